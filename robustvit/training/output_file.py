"""A checkpoint file belongs to one run, and to one process at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from robustvit.errors import RobustvitError, some_of
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.unpickling import read_file
from robustvit.training.history import curves_file, metrics_file
from robustvit.utils.files import exclusive_lock, remove_drafts


@contextmanager
def sole_writer(out: Path) -> Iterator[None]:
    with exclusive_lock(out, out.with_name(f".{out.name}.lock")):
        for path in (out, metrics_file(out), curves_file(out)):
            remove_drafts(path)
        yield


def own_checkpoint(out: Path, new: Checkpoint) -> Checkpoint:
    """The file's checkpoint if this same run wrote it, and `new` if there is no file."""
    if not out.exists():
        return new
    try:
        old = Checkpoint.parse(read_file(out), out)
    except RobustvitError:
        raise RobustvitError(f"{out} exists and is not this run's; choose another --out") from None
    before, now = (c.recipe | c.training.get("run", {}) for c in (old, new))
    differing = [key for key in before if key != "description" and before[key] != now.get(key)]
    if differing or "run" not in old.training:
        what = some_of(differing) or "settings"
        can_go_on = "resume" in old.training and old.recipe.keys() >= set(differing)
        advice = f", or finish that one with --recipe {out}" if can_go_on else ""
        raise RobustvitError(
            f"{out} belongs to a run with other {what}; choose another --out{advice}"
        )
    return old
