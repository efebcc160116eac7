"""Accuracy against the budget, and against queries."""

from collections.abc import Iterator
from io import BytesIO

import numpy as np

from robustvit.analysis.summary import Summary
from robustvit.reporting.details import finished
from robustvit.threats.base import THREATS


def plots(summary: Summary) -> Iterator[tuple[str, bytes]]:
    """A title and an SVG picture for each curve that the run can show."""
    cells = summary.manifest["cells"]
    for name, cell in cells.items():
        if cell["figure"] == "distance" and (targets := finished(summary, name)):
            threat = THREATS[str(cell["norm"])]
            costs = {t: summary.shown(t, name) * threat.scale for t in targets}
            label = f"{threat.title} budget" + (
                f", in {threat.scale}ths" if threat.scale > 1 else ""
            )
            yield f"Accuracy against the budget, from {name}", _falling_curves(costs, label)
    queried = {name: cell for name, cell in cells.items() if cell["threat"] == "query"}
    for budget in dict.fromkeys((cell["norm"], cell["eps"]) for cell in queried.values()):
        alike = [name for name, cell in queried.items() if (cell["norm"], cell["eps"]) == budget]
        name = max(alike, key=lambda name: cells[name]["steps"] or 0)
        if targets := finished(summary, name):
            verdicts = [(target, summary.verdicts[target, name]) for target in targets]
            costs = {t: np.where(v.robust, np.inf, v.passes * v.clean_correct) for t, v in verdicts}
            picture = _falling_curves(costs, "queries", cells[name]["steps"])
            yield f"Accuracy against queries, within {name}", picture


def _falling_curves(costs: dict[str, np.ndarray], label: str, end: float | None = None) -> bytes:
    """For each target, the share of images that cost more than x to fool."""
    from matplotlib import rc_context  # slow to import
    from matplotlib.figure import Figure

    finite = np.concatenate([cost[np.isfinite(cost)] for cost in costs.values()])
    x = np.linspace(0, end or (np.quantile(finite, 0.99) if len(finite) else 0) or 1, 400)
    with rc_context({"text.parse_math": False, "svg.hashsalt": "robustvit", "font.size": 9}):
        figure = Figure(figsize=(4.6, 3), layout="constrained")
        axes = figure.subplots()
        lines = [
            axes.plot(x, 100 - 100 * np.searchsorted(np.sort(cost), x, side="right") / len(cost))[0]
            for cost in costs.values()
        ]
        axes.set(xlabel=label, ylabel="accuracy, %", xlim=(0, x[-1]), ylim=(0, 100))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        # Without the space, a leading underscore would hide a name.
        axes.legend(lines, [f" {name}" for name in costs], frameon=False)
        picture = BytesIO()
        figure.savefig(picture, format="svg", metadata={"Date": None})
    return picture.getvalue()
