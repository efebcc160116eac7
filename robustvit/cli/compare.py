from typing import Any

import click

from robustvit.cli import options
from robustvit.cli.help import GroupedCommand
from robustvit.cli.train import as_keywords, jigsaw_options, training_options


@click.command(cls=GroupedCommand)
@click.option(
    "--seeds", type=options.COUNT, default=3, show_default=True, help="Pairs of models to train."
)
@click.option(
    "--match",
    type=click.Choice(["steps", "compute"]),
    default="steps",
    show_default=True,
    help="What the two models get equally. With compute, the plain one trains for longer.",
)
@jigsaw_options
@training_options
@click.option(
    "--suite",
    multiple=True,
    metavar="NAME|FILE",
    help="The attacks to run. Repeatable.  [default: the paper's three suites, and curve]",
)
@options.cell_options
@options.surrogate_option
@options.chance_option
@click.option(
    "--limit", type=options.COUNT, help="Attack a seeded sample of this many test images."
)
@click.option(
    "--out",
    default="reports/compare",
    show_default=True,
    metavar="DIR",
    help="For the checkpoints and the report.",
)
@click.option("--dry-run", is_flag=True, help="Print the cost, and stop.")
def compare(**settings: Any) -> None:
    """Train plain and jigsaw models for several seeds, attack them, and give a verdict."""
    keywords = as_keywords(**settings)

    from robustvit.experiments.compare import compare

    options.print_results(compare(progress=True, **keywords))
