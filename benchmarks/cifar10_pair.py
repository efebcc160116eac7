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
from robustvit.reporting.tables import side_by_side


def rows_of(results: robustvit.Results) -> list[list[str]]:
    return side_by_side(results.conclusions, "", list(results.cells)).rows


@click.command(help=__doc__)
@click.option("--data", required=True, type=Path)
@click.option("--out", type=Path, default="reports/cifar10-pair", show_default=True)
@click.option("--epochs", default=10, show_default=True)
@click.option("--attacked", default=200, show_default=True, help="Test images to attack.")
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
        rows.append([column, *rows_of(tested)[0][1:]])
    header = ["DeiT", "Jigsaw-ViT", "Difference"]
    print_table(["Training labels", *header], rows)

    summary = robustvit.evaluate(
        pairs["label"], data, PAPER_SUITES, limit=attacked, out=out / "attacks"
    )
    print_table(["Cell", *header], rows_of(summary))


if __name__ == "__main__":
    main()
