from pathlib import Path
from typing import Any

import click

from robustvit.cli import options
from robustvit.cli.help import GroupedCommand


@click.command(cls=GroupedCommand)
@click.option(
    "--out",
    type=Path,
    default="reports/demo",
    show_default=True,
    metavar="DIR",
    help="For the checkpoints and the report.",
)
def demo(out: Path) -> None:
    """Train DeiT and Jigsaw-ViT on digits, attack both, and compare them. Needs no network."""
    from robustvit.experiments.compare import compare

    # Two budgets of one attack, so that the table fits the screen.
    attacks: dict[str, Any] = {"suite": "fast", "eps": "8/255,16/255", "limit": 100}
    options.print_results(compare("digits", seeds=1, epochs=20, out=out, progress=True, **attacks))
    click.echo("One seed on 8×8 digits is only a demo. Next: robustvit compare --data DIR")
