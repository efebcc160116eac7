"""A small DeiT and Jigsaw pair on CIFAR-10, with clean labels and with CIFAR-10N's worst.

    python benchmarks/cifar10_pair.py --data cifar10-parquet

--data holds train.parquet, with a column noisy_worst, and test.parquet. All four models take the
same steps. The clean pair then goes through the paper's three suites. The same command resumes.
"""

import logging
from pathlib import Path

import click
from common import print_table

import robustvit
from robustvit.cli.demo import PAPER_SUITES
from robustvit.results.statistics import accuracy_text
from robustvit.results.summary import Summary


def paired_difference(summary: Summary, cell: str) -> str:
    """Jigsaw minus DeiT, with a normal 95% interval over the images."""
    deit, jigsaw = (summary.verdicts[target, cell].robust for target in summary.manifest["asked"])
    change = 100 * (jigsaw.astype(float) - deit)
    mean, reach = change.mean(), 1.96 * change.std(ddof=1) / len(change) ** 0.5
    return f"{mean:+.1f} ({mean - reach:+.1f} to {mean + reach:+.1f})"


def row(summary: Summary, cell: str, title: str) -> list[object]:
    figures = (summary[target, cell].accuracy for target in summary.manifest["asked"])
    return [
        title,
        *(accuracy_text(f, summary.n) for f in figures),
        paired_difference(summary, cell),
    ]


@click.command(help=__doc__)
@click.option("--data", required=True, type=Path)
@click.option("--out", type=Path, default="reports/cifar10-pair", show_default=True)
@click.option("--epochs", default=10, show_default=True)
@click.option("--attacked", default=500, show_default=True, help="Test images to attack.")
def main(data: Path, out: Path, epochs: int, attacked: int) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("robustvit").setLevel(logging.INFO)
    rows, pairs = [], {}
    for column in ("label", "noisy_worst"):
        pairs[column] = [out / column / "deit.pt", out / column / "jigsaw.pt"]
        for path, jigsaw in zip(pairs[column], (False, True), strict=True):
            options = {"label_column": column, "epochs": epochs, "jigsaw": jigsaw}
            robustvit.train(data, recipe="small-images", out=path, **options)
        tested = robustvit.evaluate(pairs[column], data, "clean", out=out / column / "test")
        rows.append(row(tested, "clean", column))
    header = ["DeiT", "Jigsaw-ViT", "Difference"]
    print_table(["Training labels", *header], rows)

    summary = robustvit.evaluate(
        pairs["label"], data, PAPER_SUITES, limit=attacked, out=out / "attacks"
    )
    print_table(["Cell", *header], [row(summary, cell, cell) for cell in summary.manifest["cells"]])


if __name__ == "__main__":
    main()
