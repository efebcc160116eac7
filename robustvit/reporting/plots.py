"""Accuracy under each attack, against the budget, and against queries."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from textwrap import fill
from typing import TYPE_CHECKING

import numpy as np

from robustvit.analysis.conclusions import Conclusions
from robustvit.reporting.corruptions import heat_map
from robustvit.reporting.details import finished
from robustvit.reporting.headings import headings
from robustvit.reporting.paper import paper_table
from robustvit.reporting.plot_style import add_legend, colour_of, new_figure, style
from robustvit.reporting.tables import one_line
from robustvit.runs.manifest import CLEAN, CellRecord, is_attack
from robustvit.threats.base import THREATS
from robustvit.threats.budgets import budget_label, is_unbounded
from robustvit.utils.files import as_folder_name, as_utf8

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DOTS_AN_INCH, MAX_BARS = 200, 36


@dataclass(frozen=True)
class Plot:
    # Also the stem of its files.
    name: str
    title: str
    draw: Callable[[], Figure]

    def files(self, *formats: str) -> dict[str, bytes]:
        """The picture's bytes in each format, such as png or pdf."""
        figure, found = self.draw(), {}
        with style():
            for kind in formats:
                undated = {"CreationDate": None} if kind == "pdf" else {}
                figure.savefig(stream := BytesIO(), format=kind, dpi=DOTS_AN_INCH, metadata=undated)
                figure.set_layout_engine("none")  # laying out takes longer than drawing
                found[kind] = stream.getvalue()
        return found


def plots(conclusions: Conclusions) -> Iterator[Plot]:
    """All that the run's cells can show. Nothing is drawn yet."""
    summary, cells = conclusions.summary, conclusions.summary.manifest["cells"]
    named = headings(summary.cells)
    if "corruptions" in summary.manifest["data"]:
        what = (
            "generated corruption"
            if summary.manifest["data"]["corruptions"] == "generated"
            else "corruption"
        )
        yield Plot("corruptions", f"Top-1 (%) by {what} and severity", partial(heat_map, summary))
    if any(cell["norm"] and cell["figure"] != "distance" for cell in cells.values()):
        spread = "standard deviations" if summary.manifest["groups"] else "95% intervals"
        title = f"{_quantity(conclusions)}, with {spread}"
        yield Plot("accuracy", title, partial(_bars, conclusions))
    for (threat, norm), by_budget in _strongest_by_budget(summary.cells).items():
        if len(by_budget) > 1:
            title = (
                f"{_quantity(conclusions)} under {threat} attacks, by {THREATS[norm].title} budget"
            )
            if threat == "certified":
                title = "Certified accuracy of the smoothed model, by L2 radius"
            yield Plot(
                f"budgets-{threat}-{norm}",
                title,
                partial(_at_budgets, conclusions, norm, by_budget),
            )
    for name, cell in cells.items():
        if cell["figure"] == "distance":
            title = f"{_quantity(conclusions)} against the {named[name].name} budget"
            yield Plot(as_folder_name(name), title, partial(_against_budget, conclusions, name))
    queried = {name: cell for name, cell in cells.items() if cell["threat"] == "query"}
    for norm, eps in dict.fromkeys((str(cell["norm"]), cell["eps"]) for cell in queried.values()):
        alike = [
            name for name, cell in queried.items() if (cell["norm"], cell["eps"]) == (norm, eps)
        ]
        name = max(alike, key=lambda name: cells[name]["steps"] or 0)
        title = f"{_quantity(conclusions)} against queries, under {named[name].phrase}"
        stem = f"queries-{norm}-{budget_label(eps or 0, norm)}"
        yield Plot(stem, title, partial(_against_queries, conclusions, name))


def _strongest_by_budget(cells: dict[str, CellRecord]) -> dict[tuple[str, str], dict[float, str]]:
    """For each kind of access and norm: each budget's worst case, or else its only attack."""
    found: dict[tuple[str, str], dict[float, str]] = {}
    for name, cell in cells.items():  # the worst cases come last
        if cell["eps"] is not None and not is_unbounded(cell["norm"], cell["eps"]):
            found.setdefault((cell["threat"], str(cell["norm"])), {})[cell["eps"]] = name
    return found


def _quantity(conclusions: Conclusions) -> str:
    return "Accuracy" if conclusions.summary.labelled else "Agreement"


@style()
def _bars(conclusions: Conclusions) -> Figure:
    from matplotlib.patches import Patch

    table, cells = paper_table(conclusions), conclusions.summary.cells
    columns = [c for c in table.columns if cells[c.heading.cell]["figure"] in ("robust", "top1")]
    count = len(table.models)
    if len(columns) * count > MAX_BARS:  # a worst case then stands for its attacks
        within = {name for cell in cells.values() for name in cell.get("members", ())}
        columns = [column for column in columns if column.heading.cell not in within]
        columns = columns[: max(2 * MAX_BARS // count, 2)]
    is_marked = any(each.marks for column in columns for each in column.entries)
    names = table.models + (["has a footnote"] if is_marked else [])
    height = 0.7 + len(columns) * max(0.11 * count + 0.08, 0.26)
    figure, axes, legend_columns = new_figure(max(height, 2), names)
    handles = [Patch(color=colour_of(at, count)) for at in range(count)]
    for at in range(count):
        entries = [column.entries[at] for column in columns]
        value, low, high = np.array([each.estimate or (np.nan,) * 3 for each in entries]).T
        place = np.arange(len(columns)) + 0.8 * ((at + 0.5) / count - 0.5)
        bars = axes.barh(
            place, value, 0.8 / count, color=colour_of(at, count), edgecolor="white", linewidth=0
        )
        axes.hlines(place, low, high, color="#222222", linewidth=0.8)
        for bar, each in zip(bars, entries, strict=True):
            bar.set_hatch("////" if each.marks else "")
    handles += [Patch(facecolor="#777777", edgecolor="white", hatch="////")] if is_marked else []
    labels = [fill(as_utf8(one_line(column.heading.title)), 34) for column in columns]
    axes.set_yticks(range(len(columns)), labels)
    axes.set(xlabel=f"{_quantity(conclusions)} (%)", xlim=(0, 100), ylim=(len(columns) - 0.5, -0.5))
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", alpha=0.25)
    add_legend(figure, handles, names, legend_columns)
    return figure


@style()
def _at_budgets(conclusions: Conclusions, norm: str, cells: dict[float, str]) -> Figure:
    # The smoothed model has a clean accuracy of its own.
    if is_attack(conclusions.summary.cells[cells[max(cells)]]):
        cells = {0.0: CLEAN} | cells
    budgets = sorted(cells)
    table = paper_table(conclusions, [cells[eps] for eps in budgets])
    rows = list(zip(*(column.entries for column in table.columns), strict=True))
    names = [
        f"{name} (has footnotes)" if any(each.marks for each in row) else name
        for name, row in zip(table.models, rows, strict=True)
    ]
    figure, axes, legend_columns = new_figure(3.2, names)
    x = np.array(budgets) * THREATS[norm].scale
    for at, row in enumerate(rows):
        value, low, high = np.array([each.estimate or (np.nan,) * 3 for each in row]).T
        colour, marked = colour_of(at, len(rows)), [bool(each.marks) for each in row]
        axes.plot(x, value, "o-", color=colour, markersize=5, clip_on=False)
        axes.scatter(x[marked], value[marked], 8, "white", zorder=3, clip_on=False)
        axes.fill_between(x, low, high, color=colour, alpha=0.12, linewidth=0)
    axes.set(
        xlabel=_budget_label(norm), ylabel=f"{_quantity(conclusions)} (%)", ylim=(0, 100), xticks=x
    )
    axes.grid(alpha=0.25)
    add_legend(figure, list(axes.lines), names, legend_columns)
    return figure


def _budget_label(norm: str) -> str:
    threat = THREATS[norm]
    return f"{threat.title} budget" + (f" (in {threat.scale}ths)" if threat.scale > 1 else "")


def _against_budget(conclusions: Conclusions, cell: str) -> Figure:
    summary = conclusions.summary
    threat = THREATS[str(summary.cells[cell]["norm"])]
    costs = {t: summary.shown(t, cell) * threat.scale for t in finished(summary, cell)}
    return _falling_curves(conclusions, cell, costs, _budget_label(threat.name))


def _against_queries(conclusions: Conclusions, cell: str) -> Figure:
    summary = conclusions.summary
    verdicts = {target: summary.verdicts[target, cell] for target in finished(summary, cell)}
    costs = {t: np.where(v.robust, np.inf, v.passes * v.clean_correct) for t, v in verdicts.items()}
    return _falling_curves(conclusions, cell, costs, "Queries", summary.cells[cell]["steps"])


@style()
def _falling_curves(
    conclusions: Conclusions,
    cell: str,
    costs: dict[str, np.ndarray],
    label: str,
    end: float | None = None,
) -> Figure:
    """For each target, the share of images that cost more than x to fool."""
    finite = np.concatenate([[], *(cost[np.isfinite(cost)] for cost in costs.values())])
    x = np.linspace(0, end or (np.quantile(finite, 0.99) if len(finite) else 0) or 1, 400)
    names = [f"{t} (flagged)" if conclusions.is_doubted(t, cell) else t for t in costs]
    figure, axes, legend_columns = new_figure(3.2, names)
    for target, cost in costs.items():
        standing = 100 - 100 * np.searchsorted(np.sort(cost), x, side="right") / len(cost)
        colour = colour_of(conclusions.targets.index(target), len(conclusions.targets))
        axes.plot(x, standing, "--" if conclusions.is_doubted(target, cell) else "-", color=colour)
    axes.set(xlabel=label, ylabel=f"{_quantity(conclusions)} (%)", xlim=(0, x[-1]), ylim=(0, 100))
    axes.grid(alpha=0.25)
    add_legend(figure, list(axes.lines), names, legend_columns)
    return figure
