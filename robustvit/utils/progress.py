"""A progress bar on a terminal, and a line a minute in a log file."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as columns
from rich.console import Console

log = logging.getLogger(__name__)
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
Advance = Callable[[float, str], None]


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress_bar(total: float, shown: bool) -> Iterator[Advance]:
    """Yields `advance(amount, what_is_running)`."""
    bar = columns.Progress(
        columns.TextColumn("{task.description}", markup=False),
        columns.BarColumn(),
        columns.TaskProgressColumn(),
        columns.TimeElapsedColumn(),
        columns.TextColumn("{task.fields[left]}"),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not (shown and console.is_terminal),
    )
    task = bar.add_task("starting", total=total, left="")
    started = logged = time.monotonic()
    done = 0.0

    def advance(amount: float, running: str) -> None:
        nonlocal done, logged
        done += amount
        now = time.monotonic()
        left = f"{duration((now - started) * max(total - done, 0) / done)} left" if done else ""
        bar.update(task, completed=done, description=running, left=left)
        if shown and not console.is_terminal and now - logged > 60:
            logged = now
            log.info("%.0f%%, %s (%s)", 100 * done / total, left, running)

    with bar:
        yield advance


@contextmanager
def quietly() -> Iterator[None]:
    """Only warnings are logged inside. It is for a rehearsal of work that will report itself."""
    logger = logging.getLogger("robustvit")
    level = logger.level
    logger.setLevel(max(logger.getEffectiveLevel(), logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)
