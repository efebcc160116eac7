"""manifest.json: everything that decides a run's outcomes. Only like runs are ever joined."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from robustvit.errors import RobustvitError
from robustvit.files import write_text

FORMAT_VERSION = 1
FILE_NAME = "manifest.json"
Manifest = dict[str, Any]
SECTIONS = (
    "data",
    "seed",
    "precision",
    "targets",
    "surrogates",
    "cells",
    "asked",
    "groups",
    "notes",
    "versions",
)
MODEL_IDENTITY = ("weights", "preprocessing", "labels")
CELL_IDENTITY = ("attack", "parameters", "surrogate", "figure")


def read_manifest(folder: Path) -> Manifest:
    path = folder / FILE_NAME
    if not path.is_file():
        raise RobustvitError(f"{folder} is not a run folder: it has no {FILE_NAME}")
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format_version"] != FORMAT_VERSION:
            version = manifest["format_version"]
            raise RobustvitError(f"{path} has format version {version}; upgrade robustvit")
        return {key: manifest[key] for key in ("format_version", *SECTIONS)}
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise RobustvitError(f"{path} is damaged, or is not robustvit's") from error


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_text(folder / FILE_NAME, json.dumps(manifest, indent=2, ensure_ascii=False) + "\n")


def is_labelled(manifest: Manifest) -> bool:
    return not manifest["data"].get("unlabelled")


def conflict(old: Manifest, new: Manifest) -> str | None:
    """Why the outcomes of two runs may not stand in one table."""
    if old["data"]["fingerprint"] != new["data"]["fingerprint"]:
        return f"other images or labels ({old['data']['n']} of {old['data']['source']})"
    for key in ("seed", "precision"):
        if old[key] != new[key]:
            return f"another {key} ({old[key]})"
    cells = (*old["cells"].values(), *new["cells"].values())
    if len({cell["figure"] for cell in cells if cell["surrogate"]}) > 1:
        return "another transfer_figure"
    for section, keys in (
        ("targets", MODEL_IDENTITY),
        ("surrogates", MODEL_IDENTITY),
        ("cells", CELL_IDENTITY),
    ):
        for name in old[section].keys() & new[section].keys():
            before, after = old[section][name], new[section][name]
            if changed := [key for key in keys if before[key] != after[key]]:
                return f"other {changed[0]} for {name}"
            # Code can change a model without touching its weights. Devices differ only slightly.
            then, now = (np.array(entry.get("signature", [0.0])) for entry in (before, after))
            if then.shape != now.shape or np.abs(then - now).max() > 1e-3 * np.abs(then).max():
                return f"a {name} that gave other outputs"
    return None


def joined(old: Manifest, new: Manifest) -> Manifest:
    asked = {
        target: list(dict.fromkeys(old["asked"].get(target, []) + new["asked"].get(target, [])))
        for target in old["asked"] | new["asked"]
    }
    return (
        old
        | {section: old[section] | new[section] for section in ("targets", "surrogates", "cells")}
        | {
            key: old[key] + [v for v in new[key] if v not in old[key]]
            for key in ("notes", "versions")
        }
        | {"asked": asked, "groups": new["groups"] or old["groups"]}
    )


def tell_targets_apart(old: Manifest, new: Manifest, folder: Path) -> dict[str, str]:
    """Rename, within `new`, each target that has the name of another model in `old`."""
    names = {
        name: f"{folder.resolve().name}/{name}"
        for name, target in new["targets"].items()
        if any(old["targets"].get(name, target)[key] != target[key] for key in MODEL_IDENTITY)
    }
    for section in ("targets", "asked"):
        new[section] = {names.get(name, name): entry for name, entry in new[section].items()}
    new["groups"] = {
        group: [names.get(t, t) for t in targets] for group, targets in new["groups"].items()
    }
    return names
