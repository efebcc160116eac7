from pathlib import Path

import click


@click.command()
@click.argument("folders", nargs=-1, required=True, type=Path, metavar="DIR...")
@click.option("--format", "kind", type=click.Choice(["md", "csv", "latex", "html"]), default="md")
def report(folders: tuple[Path, ...], kind: str) -> None:
    """Print the report of one or more run folders."""
    from robustvit.report.formats import FORMATS
    from robustvit.results.summary import Summary

    click.echo(FORMATS[kind](Summary(folders)), nl=False)
