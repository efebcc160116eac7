"""Open a run folder for writing, without mixing unlike runs or racing another process."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from robustvit.errors import RobustvitError
from robustvit.files import claim
from robustvit.results.identity import conflict, joined
from robustvit.results.manifest import FILE_NAME, Manifest, read_manifest, write_manifest
from robustvit.results.reuse import obstacle
from robustvit.results.summary import Summary

PATIENCE_SECONDS, POLL_SECONDS = 900, 3


def turn(folder: Path) -> FileLock:
    """Ranks take turns at the files that they share."""
    return FileLock(folder / ".locks" / "shared")


def checked_against(folder: Path, manifest: Manifest) -> Manifest:
    """The manifest that the folder would have with this run added."""
    if (folder / FILE_NAME).exists():
        old = read_manifest(folder)
        if reason := conflict(old, manifest):
            keeping = f", and --reuse {folder} for the images that both have"
            raise RobustvitError(
                f"{folder} holds a run with {reason}; choose another --out"
                + keeping * (obstacle(folder, manifest) is None)
            )
        return joined(old, manifest)
    if folder.is_file():
        raise RobustvitError(f"--out {folder} is a file, not a folder")
    if taken := [
        name
        for name in ("outcomes", "results.csv", "report.md", "report.html", "audit.csv")
        if (folder / name).exists()
    ]:
        # Another rank may have started in the moment since the first look.
        if (folder / FILE_NAME).exists():
            return checked_against(folder, manifest)
        if taken[0] == "outcomes":
            raise RobustvitError(
                f"{folder} has outcomes but no {FILE_NAME}, which alone says what made them; "
                "restore that file to keep them, or remove the folder or choose another --out"
            )
        raise RobustvitError(f"{folder} has a {taken[0]} but no {FILE_NAME}; choose another --out")
    return manifest


@contextmanager
def writing_to(folder: Path, manifest: Manifest, rank: int) -> Iterator[None]:
    checked_against(folder, manifest)
    with claim(folder, _rank_lock(folder, rank)):
        with turn(folder):
            write_manifest(folder, checked_against(folder, manifest))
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
        summary = Summary([folder])
        if all(summary[pair].complete for pair in pairs):
            return
        time.sleep(POLL_SECONDS)
