from pathlib import Path

import click

from robustvit.cli import options


@click.command()
@click.argument("folders", nargs=-1, required=True, type=Path, metavar="DIR...")
@click.option("--format", "kind", type=click.Choice(["md", "csv", "latex", "html"]), default="md")
@options.verdict_options
def report(
    folders: tuple[Path, ...], kind: str, groups: tuple[str, ...], fail_under: float | None
) -> None:
    """Print the report of one or more run folders."""
    from robustvit.analysis.comparison import parse_groups
    from robustvit.analysis.conclusions import Conclusions
    from robustvit.analysis.summary import Summary
    from robustvit.reporting.formats import FORMATS

    summary = Summary(folders)
    if groups:
        summary.manifest["groups"] = parse_groups(list(groups), list(summary.manifest["asked"]))
    click.echo(FORMATS[kind](Conclusions(summary)), nl=False)
    options.apply_gate(summary, fail_under)
