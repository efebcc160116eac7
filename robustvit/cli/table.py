from pathlib import Path
from typing import Any

import click

from robustvit.cli import options
from robustvit.cli.help import GroupedCommand


@click.command(cls=GroupedCommand)
@options.folders_argument
@click.option(
    "--format",
    type=click.Choice(["latex", "md", "csv"]),
    default="latex",
    show_default=True,
    help="LaTeX needs booktabs.",
)
@click.option(
    "--columns",
    multiple=True,
    metavar="GLOB,...",
    help="The attacks to show, in order, such as 'clean,pgd7-*'.  [default: all]",
)
@click.option(
    "--model",
    "models",
    multiple=True,
    metavar="NAME[=TITLE]",
    help="A model to show, with the name to print. Repeatable.  [default: all]",
)
@click.option("--intervals", is_flag=True, help="Show each figure's 95% interval.")
@click.option("--caption", metavar="TEXT", help="Replaces the caption.")
@click.option("--label", default="tab:robustness", show_default=True, help="For LaTeX's \\ref.")
@click.option(
    "--page",
    type=click.Choice(["two-column", "one-column"]),
    default="two-column",
    show_default=True,
    help="The layout that the LaTeX has to fit.",
)
@options.group_option
def table(
    folders: tuple[Path, ...], groups: tuple[str, ...], models: tuple[str, ...], **settings: Any
) -> None:
    """Print a run's table for a paper: models as rows, and attacks as columns."""
    from robustvit.reporting.latex import warn_of_engine
    from robustvit.reporting.results import open_run

    results, titles = open_run(*folders, groups=groups), dict[str, str]()
    for text in models:
        name, _, title = text.partition("=")
        is_whole = text in results.conclusions.sides or not title
        name, title = (text, text) if is_whole else (name, title)
        if titles.setdefault(name, title) != title:
            raise click.UsageError(f"--model names {name} twice")
    warn_of_engine(text := results.table(models=titles, **settings))
    click.echo(text, nl=False)
