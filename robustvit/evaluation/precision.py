"""Choose a run's precision, and each model's within it."""

from collections.abc import Callable, Sequence
from pathlib import Path

from robustvit.backends.base import DTYPES
from robustvit.engine.runner import Runner
from robustvit.results.manifest import FILE_NAME, Manifest, read_manifest


def settle_precision(
    asked: str,
    runners: Sequence[Runner],
    manifest: Manifest,
    folder_for: Callable[[Manifest], Path],
    reuse: str | Path | None,
) -> str:
    """Set each runner's precision, and return the run's.

    With `auto`, a run that was begun on another machine or release goes on as it began.
    `folder_for` gives the folder that a run with some manifest would have.
    """
    precision, gains = asked, any(runner.gains_from_reducing for runner in runners)
    if asked == "auto":
        first = runners[0]
        fastest = first.passes.kind.fast_precision(first.device) if gains else "fp32"
        folders = [folder_for({**manifest, "precision": each}) for each in (fastest, *DTYPES)]
        folders += [Path(reuse)] if reuse else []
        begun = next((folder for folder in folders if (folder / FILE_NAME).is_file()), None)
        precision = read_manifest(begun)["precision"] if begun else fastest
    for runner in runners:
        is_left_exact = asked == "auto" and gains and not runner.gains_from_reducing
        runner.precision = "fp32" if is_left_exact else precision
    return precision
