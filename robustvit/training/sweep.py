"""Train over a grid of η and γ (the paper's Tables 7 and 10)."""

import csv
from collections.abc import Sequence
from io import StringIO
from itertools import product
from pathlib import Path
from typing import Any

from robustvit.devices import rank_and_world
from robustvit.files import write_text
from robustvit.results.statistics import interval
from robustvit.training.recipe import read_recipe
from robustvit.training.start import train


def sweep(
    etas: Sequence[float], mask_ratios: Sequence[float], out: Path, **settings: Any
) -> list[dict[str, Any]]:
    """One row for the plain model and one for each pair. Finished models are not trained again."""
    points: list[dict[str, Any]] = [{"jigsaw": False}]
    for eta, ratio in product(dict.fromkeys(filter(None, etas)), dict.fromkeys(mask_ratios)):
        points.append({"jigsaw": True, "eta": eta, "mask_ratio": ratio})
        read_recipe("digits", points[-1])  # a bad value must not wait for its turn
    rows = []
    for point in points:
        name = "eta{eta:g}-mask{mask_ratio:g}".format(**point) if point["jigsaw"] else "plain"
        run = train(out=out / f"{name}.pt", **settings | point).training
        top1, n = run["test"]["top1"], run["test"]["n"]
        low, high = interval(round(top1 * n / 100), n)
        figures = {
            "validation": run["best"]["value"],
            "test_top1": top1,
            "ci_low": low,
            "ci_high": high,
        }
        rows.append(
            {
                "checkpoint": f"{name}.pt",
                "eta": point.get("eta", 0),
                "mask_ratio": point.get("mask_ratio"),
            }
            | {key: round(value, 4) for key, value in figures.items()}
            | {"n": n}
        )
    if rank_and_world()[0] == 0:
        table = StringIO()
        writer = csv.DictWriter(table, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_text(out / "sweep.csv", table.getvalue())
    return rows
