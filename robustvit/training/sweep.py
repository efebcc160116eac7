"""Train over a grid of η and γ (the paper's Tables 7 and 10)."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from robustvit.analysis.statistics import interval
from robustvit.config.recipe import read_recipe
from robustvit.errors import RobustvitError
from robustvit.training.train import train
from robustvit.utils.cluster import rank_and_world
from robustvit.utils.files import write_table


def sweep(
    etas: Sequence[float], mask_ratios: Sequence[float], out: Path, **settings: Any
) -> list[dict[str, Any]]:
    """One row for the plain model and one for each pair. Finished models are not trained again."""
    recipe = read_recipe(settings["recipe"]) if "recipe" in settings else None
    if settings.get("objective", recipe and recipe.loss.objective) == "pretext":
        raise RobustvitError("a sweep compares classifiers, which the pretext task does not train")
    points: list[dict[str, Any]] = [{"jigsaw": False}]
    for eta, ratio in product(dict.fromkeys(filter(None, etas)), dict.fromkeys(mask_ratios)):
        points.append({"jigsaw": True, "eta": eta, "mask_ratio": ratio})
        read_recipe("digits", points[-1])  # a bad value must not wait for its turn
    rows = []
    for point in points:
        name = "eta{eta:g}-mask{mask_ratio:g}".format(**point) if point["jigsaw"] else "plain"
        run = train(out=out / f"{name}.pt", **settings | point).training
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
