"""The command line. Nothing here imports torch until a command runs."""

import gc
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import click

from robustvit import __version__
from robustvit.cli.attack import attack
from robustvit.cli.cache import cache
from robustvit.cli.compare import compare
from robustvit.cli.demo import demo
from robustvit.cli.eval import evaluate
from robustvit.cli.inspect import inspect
from robustvit.cli.list import listing
from robustvit.cli.report import report
from robustvit.cli.segment import segment
from robustvit.cli.sweep import sweep
from robustvit.cli.table import table
from robustvit.cli.train import train
from robustvit.errors import RobustvitError

INTERRUPTED = "Interrupted. Run the same command again to continue."


@click.group(
    commands=[
        attack,
        cache,
        compare,
        demo,
        evaluate,
        inspect,
        listing,
        report,
        segment,
        sweep,
        table,
        train,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="robustvit")
def cli() -> None:
    """Train DeiT and Jigsaw-ViT, and measure image classifiers under attack."""


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from robustvit.utils.cluster import rank_and_world
        from robustvit.utils.progress import console

        is_for_all = record.levelno >= logging.WARNING or hasattr(record, "from_any_rank")
        if is_for_all or rank_and_world()[0] == 0:
            console.print(record.getMessage())


def _fail(message: str, status: int) -> NoReturn:
    click.echo(" ".join(message.split()), err=True)
    sys.exit(status)


def launch() -> None:
    """The program's entry point."""
    # Importing torch and timm makes millions of objects, which the collector would scan over and
    # over, and once more at exit.
    gc.set_threshold(200_000)
    try:
        main()
    finally:
        gc.freeze()


def main(args: Sequence[str] | None = None) -> None:
    for name in ("stdout", "stderr"):  # a job's launcher may have closed them
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    log = logging.getLogger("robustvit")
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [_AboveTheBar()], False
    warnings.filterwarnings("ignore", "Image size .* decompression bomb")  # our limit is lower
    # Slurm and torchrun send SIGTERM. Unwinding as for Ctrl-C saves what is finished.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        cli.main(args, prog_name="robustvit", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        _fail(f"Error: {error.format_message()}", error.exit_code)
    except (RobustvitError, OSError) as error:
        _fail(f"Error: {error}", 1)
    except click.Abort:
        _fail(INTERRUPTED, 130)
    except (MemoryError, RuntimeError) as error:
        from robustvit.utils.devices import is_out_of_memory

        # Python 3.11 wraps a Ctrl-C that lands while an import is defining a class.
        if isinstance(error.__cause__, KeyboardInterrupt):
            _fail(INTERRUPTED, 130)
        if not is_out_of_memory(error):
            raise
        _fail("Error: out of memory; free some, or try another --device", 1)
