"""Open a run folder for writing, without mixing unlike runs or racing another process."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from robustvit.errors import RobustvitError
from robustvit.runs.identity import conflict, merged
from robustvit.runs.manifest import MANIFEST_FILE, Manifest, read_manifest, write_manifest
from robustvit.runs.outcomes import OutcomeStore
from robustvit.runs.reuse import why_not_reusable
from robustvit.utils.files import exclusive_lock

PATIENCE_SECONDS, POLL_SECONDS = 900, 3
RUN_FILES = (
    *("outcomes", "results.csv", "report.md", "report.html", "audit.csv"),
    *("paper_table.tex", "paper_table.md", "paper_table.csv", "plots/accuracy.pdf"),
)


def shared_files_lock(folder: Path) -> FileLock:
    """A lock for the files that all ranks write."""
    return FileLock(folder / ".locks" / "shared")


def merged_manifest(folder: Path, manifest: Manifest) -> Manifest:
    """The manifest that the folder would have with this run added."""
    if (folder / MANIFEST_FILE).exists():
        old = read_manifest(folder)
        if reason := conflict(old, manifest):
            advice = "choose another --out"
            if not why_not_reusable(folder, manifest):
                advice += f", and --reuse {folder} for the images that both have"
            raise RobustvitError(f"{folder} holds a run with {reason}; {advice}")
        return merged(old, manifest)
    if folder.is_file():
        raise RobustvitError(f"--out {folder} is a file, not a folder")
    if taken := [name for name in RUN_FILES if (folder / name).exists()]:
        # Another rank may have started in the moment since the first look.
        if (folder / MANIFEST_FILE).exists():
            return merged_manifest(folder, manifest)
        if taken[0] == "outcomes":
            raise RobustvitError(
                f"{folder} has outcomes but no {MANIFEST_FILE}, which alone says what made them; "
                "restore that file to keep them, or remove the folder or choose another --out"
            )
        raise RobustvitError(
            f"{folder} has a {taken[0]} but no {MANIFEST_FILE}; choose another --out"
        )
    return manifest


@contextmanager
def writing_to(folder: Path, manifest: Manifest, rank: int) -> Iterator[None]:
    merged_manifest(folder, manifest)
    with exclusive_lock(folder, _rank_lock(folder, rank)):
        with shared_files_lock(folder):
            write_manifest(folder, merged_manifest(folder, manifest))
        yield


def _rank_lock(folder: Path, rank: int) -> Path:
    return folder / ".locks" / f"rank-{rank}"


def wait_for_ranks(folder: Path, manifest: Manifest, world: int) -> None:
    """Until the other ranks have finished the run that `manifest` describes, or have died."""
    pairs = [(target, cell) for target, cells in manifest["asked"].items() for cell in cells]
    # A rank that holds no lock, and has not done its part, is dead or has not begun.
    for _ in range(PATIENCE_SECONDS // POLL_SECONDS):
        for rank in range(world):
            with FileLock(_rank_lock(folder, rank)).acquire(poll_interval=0.5):
                pass
        store = OutcomeStore(folder, [""] * manifest["data"]["n"])
        if not any(store.missing(*pair).any() for pair in pairs):
            return
        time.sleep(POLL_SECONDS)
