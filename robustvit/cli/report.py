from pathlib import Path

import click

from robustvit.cli import options
from robustvit.cli.help import GroupedCommand


@click.command(cls=GroupedCommand)
@options.folders_argument
@click.option(
    "--format",
    "kind",
    type=click.Choice(["md", "csv", "latex", "html"]),
    default="md",
    show_default=True,
    help="csv has only the rows of results.csv.",
)
@click.option(
    "--plots", type=Path, metavar="DIR", help="Also save the plots there, as PDF and PNG."
)
@options.verdict_options
def report(
    folders: tuple[Path, ...],
    kind: str,
    plots: Path | None,
    groups: tuple[str, ...],
    fail_under: float | None,
) -> None:
    """Print the whole report of one or more run folders."""
    from robustvit.reporting.formats import FORMATS, write_plots
    from robustvit.reporting.latex import warn_of_engine
    from robustvit.reporting.results import open_run

    conclusions = open_run(*folders, groups=groups).conclusions
    warn_of_engine(text := FORMATS[kind](conclusions))
    click.echo(text, nl=False)
    if plots:
        write_plots(conclusions, plots)
    options.apply_gate(conclusions, fail_under)
