from typing import Any

import click

from robustvit.cli import options
from robustvit.cli.help import GroupedCommand


@click.command(cls=GroupedCommand)
@click.option(
    "--suite",
    multiple=True,
    default=["fast"],
    metavar="NAME|FILE",
    help="The attacks: a name from `robustvit list`, or a YAML file. Repeatable.  [default: fast]",
)
@options.targets_option
@options.surrogate_option
@click.option(
    "--stand-in", metavar="MODEL", help="A differentiable model that behaves as the target."
)
@options.data_option
@options.label_options
@options.selection_options
@options.cell_options
@click.option(
    "--sigma",
    metavar="0.25",
    help="The noise of --suite certify.  [default: the training's, or 0.25]",
)
@options.description_options
@options.seed_option
@options.batch_option
@options.device_option
@options.precision_option
@options.compile_option
@click.option("--cache/--no-cache", default=True, help="Keep transfer images for other targets.")
@options.verdict_options
@click.option("--out", metavar="DIR", help="The run folder.  [default: under reports/]")
@click.option("--reuse", metavar="DIR", help="Take outcomes from a run that shares some images.")
@click.option("--save-adversarial", metavar="DIR", help="Save the crafted images as PNG.")
@options.chance_option
@click.option("--dry-run", is_flag=True, help="Print the plan and an estimate of the time.")
def attack(fail_under: float | None, **settings: Any) -> None:
    """Measure accuracy under a suite of attacks."""
    from robustvit.evaluation.evaluate import evaluate

    options.print_results(evaluate(progress=True, **settings), fail_under)
