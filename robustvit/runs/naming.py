"""Name a run's default folder, so that the same command finds it again."""

import re
import time
import uuid
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from robustvit.runs.identity import conflict
from robustvit.runs.manifest import MANIFEST_FILE, Manifest, read_manifest
from robustvit.runs.reuse import UNREADABLE_LIST, why_not_reusable
from robustvit.utils.files import digest

MODEL_IDENTITY = ("weights", "preprocessing", "labels")
CELL_IDENTITY = ("attack", "parameters", "surrogate", "figure")


def settings_hash(manifest: Manifest, models: Sequence[str], cells: Sequence[str]) -> str:
    """A hash of the weights and settings behind these models' outcomes in these cells."""
    described = manifest["surrogates"] | manifest["targets"]
    return digest(
        [manifest["data"]["fingerprint"], manifest["seed"], manifest["precision"]],
        {name: [dict(described[name])[key] for key in MODEL_IDENTITY] for name in models},
        {name: [dict(manifest["cells"][name])[key] for key in CELL_IDENTITY] for name in cells},
    )


def stopped_siblings(folder: Path, manifest: Manifest) -> list[Path]:
    """The default folders of this same command from before its unreadable images were fixed."""
    title = folder.name.rpartition("-")[0]
    marked = (path.parent for path in folder.parent.glob(f"{title}-*/{UNREADABLE_LIST}"))
    return [other for other in marked if other != folder and not why_not_reusable(other, manifest)]


def default_folder(suite_name: str, manifest: Manifest, reusable: bool) -> Path:
    """The same command finds the same folder, as long as its models and attacks behave alike."""
    title = re.sub(r"[^\w.+-]+", "_", f"{suite_name}-{'+'.join(manifest['targets'])}")[:80]
    if not reusable:
        return Path("reports") / f"{title}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    models = [*manifest["targets"], *manifest["surrogates"]]
    name = f"{title}-{settings_hash(manifest, models, list(manifest['cells']))[:8]}"
    # Behaviour is compared with a tolerance, so it cannot be a part of the hash.
    folders = (Path("reports", name if number == 1 else f"{name}.{number}") for number in count(1))
    return next(
        folder
        for folder in folders
        if not (folder / MANIFEST_FILE).is_file() or not conflict(read_manifest(folder), manifest)
    )
