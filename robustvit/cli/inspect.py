from pathlib import Path
from typing import Any

import click

from robustvit.cli import options
from robustvit.cli.help import Group

image_options = options.together(
    options.data_option,
    options.split_option,
    options.skip_option,
)


@click.group(cls=Group)
def inspect() -> None:
    """Draw a model's attention, or have it solve puzzles."""


@inspect.command()
@options.targets_option
@image_options
@click.option("--limit", type=options.COUNT, default=8, show_default=True, help="Images to draw.")
@click.option(
    "--heads",
    type=click.Choice(["joined", "averaged", "apart"]),
    default="joined",
    show_default=True,
    help="One map from all heads, the mean of their maps, or a map for each.",
)
@click.option(
    "--colours",
    type=click.Choice(["log", "linear"]),
    default="log",
    show_default=True,
    help="The scale of the maps.",
)
@click.option("--attack", metavar="NAME", help="An attack such as pgd, or a cell such as fgsm-4.")
@click.option("--eps", metavar="8/255", help="Replaces the attack's budget.")
@click.option("--suite", metavar="NAME|FILE", help="Where to find the attack.")
@click.option("--resolution", type=options.COUNT, help="The input's side.  [default: the model's]")
@options.description_options
@options.seed_option
@options.device_option
@click.option(
    "--out",
    type=Path,
    default="reports/attention",
    show_default=True,
    metavar="DIR",
    help="For the picture and the maps.",
)
def attention(**settings: Any) -> None:
    """Draw the last block's attention (the paper's Figure 2)."""
    from robustvit.inspection.attention import inspect_attention

    inspect_attention(**settings)
    click.echo(f"Picture: {settings['out'] / 'attention.png'}, and attention.npz beside it")


@inspect.command()
@click.option(
    "--target", "model", required=True, metavar="MODEL", help="A model with a jigsaw head."
)
@image_options
@click.option(
    "--limit", type=options.COUNT, default=1000, show_default=True, help="Images to solve."
)
@click.option("--show", type=options.COUNT, default=8, show_default=True, help="Images to draw.")
@options.description_options
@options.seed_option
@options.device_option
@click.option(
    "--out",
    type=Path,
    default="reports/puzzle",
    show_default=True,
    metavar="DIR",
    help="For the report and the pictures.",
)
def puzzle(**settings: Any) -> None:
    """Shuffle each image's patches, and have the jigsaw head put them back."""
    from robustvit.inspection.puzzle import inspect_puzzle
    from robustvit.reporting.terminal import print_notes, print_table

    result = inspect_puzzle(progress=True, **settings)
    print_table(result.table)
    click.echo(result.verdict)
    print_notes(result.notes)
    click.echo(f"Report: {settings['out'] / 'puzzle.md'}, with puzzle.png and positions.png")
