"""Train over a grid of η and γ (the paper's Tables 7 and 10)."""

import logging
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from robustvit.analysis.statistics import interval
from robustvit.experiments.series import classifier_planner, train_all, training_cost
from robustvit.utils.cluster import rank_and_world
from robustvit.utils.files import write_table

log = logging.getLogger(__name__)


def sweep(
    etas: Sequence[float], mask_ratios: Sequence[float], out: Path, **settings: Any
) -> list[dict[str, Any]]:
    """One row for the plain model and one for each pair. Finished models are not trained again."""
    planner = classifier_planner(**settings)
    points: list[dict[str, Any]] = [{"jigsaw": False}]
    for eta, ratio in product(dict.fromkeys(filter(None, etas)), dict.fromkeys(mask_ratios)):
        points.append({"jigsaw": True, "eta": eta, "mask_ratio": ratio})
    names = ["plain", *("eta{eta:g}-mask{mask_ratio:g}".format(**point) for point in points[1:])]
    seed = planner.options.seed
    runs = [
        planner.plan(out / f"{n}.pt", point, seed) for n, point in zip(names, points, strict=True)
    ]
    log.info("%s", training_cost(runs))
    rows = []
    for name, point, checkpoint in zip(names, points, train_all(runs), strict=True):
        run = checkpoint.training
        best = next(row for row in run["history"] if row["step"] == run["best"]["step"])
        top1, n = run["test"]["top1"], run["test"]["n"]
        low, high = interval(round(top1 * n / 100), n)
        figures = {
            "validation": best["val_top1"],
            "test_top1": top1,
            "ci_low": low,
            "ci_high": high,
        }
        row = {"checkpoint": f"{name}.pt", "eta": point.get("eta", 0)}
        row |= {"mask_ratio": point.get("mask_ratio")}
        rows.append(row | {key: round(value, 4) for key, value in figures.items()} | {"n": n})
    if rank_and_world()[0] == 0:
        write_table(out / "sweep.csv", rows)
    return rows
