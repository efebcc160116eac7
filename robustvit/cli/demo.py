from pathlib import Path

import click

from robustvit.cli.help import GroupedCommand

PAPER_SUITES = ("whitebox", "blackbox-query", "blackbox-transfer")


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
    from robustvit.evaluation.evaluate import evaluate
    from robustvit.reporting.terminal import print_summary
    from robustvit.training.train import train

    targets = [out / "deit.pt", out / "jigsaw.pt"]
    for path, jigsaw in zip(targets, (False, True), strict=True):
        train(jigsaw=jigsaw, out=path, progress=True)
    results = evaluate(targets, suite=PAPER_SUITES, limit=200, out=out, progress=True)
    print_summary(results.conclusions)
    click.echo("One seed on 8×8 digits shows the tool at work, not which model is more robust.")
