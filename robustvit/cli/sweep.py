from pathlib import Path
from typing import Any

import click

from robustvit.cli.help import GroupedCommand
from robustvit.cli.train import as_keywords, training_options


def _numbers(context: click.Context, option: click.Parameter, text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text} is not a list such as 0.5,1,2") from None


@click.command(cls=GroupedCommand)
@click.option(
    "--eta",
    "etas",
    default="0.5,1,2",
    show_default=True,
    callback=_numbers,
    help="The jigsaw loss's weights to try.",
)
@click.option(
    "--mask-ratio",
    "ratios",
    default="0,0.1,0.2,0.5",
    show_default=True,
    callback=_numbers,
    help="The shares of dropped patches to try.",
)
@training_options
@click.option(
    "--out",
    type=Path,
    default="sweep",
    show_default=True,
    metavar="DIR",
    help="For the checkpoints and the table.",
)
def sweep(etas: list[float], ratios: list[float], out: Path, **settings: Any) -> None:
    """Train a plain model and a grid of jigsaw models, and print one table."""
    from robustvit.analysis.statistics import accuracy_text
    from robustvit.experiments.sweep import sweep
    from robustvit.reporting.tables import Table
    from robustvit.reporting.terminal import print_table
    from robustvit.utils.cluster import rank_and_world

    rows = sweep(etas, ratios, out, progress=True, **as_keywords(**settings))
    best = max(rows, key=lambda row: row["validation"])
    lines = [
        [
            f"{row['eta']:g}",
            "–" if row["mask_ratio"] is None else f"{row['mask_ratio']:g}",
            ("* " if row is best else "") + f"{row['validation']:.1f}",
            accuracy_text(row["test_top1"], row["n"]),
            f"{row['test_top1'] - rows[0]['test_top1']:+.1f}",
        ]
        for row in rows
    ]
    if rank_and_world()[0] == 0:
        title = (
            f"Top-1 in percent; n = {best['n']} test images, 95% intervals. * Best on validation."
        )
        print_table(Table(title, ["η", "γ", "Validation", "Test", "From plain"], lines, 2))
        click.echo(f"Table: {out / 'sweep.csv'}")
