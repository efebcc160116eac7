"""Tables of accuracies by kind of attack, laid out like Jigsaw-ViT's Tables 4 and 5."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from robustvit.analysis.comparison import Comparison
from robustvit.analysis.conclusions import Conclusions
from robustvit.analysis.statistics import estimate_text
from robustvit.reporting.entries import distance_entry, text_with_flags
from robustvit.runs.manifest import CellRecord
from robustvit.threats.base import DEFAULT_NORM, THREATS
from robustvit.threats.budgets import budget_text


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    label_columns: int = 1


def comparison_text(row: Comparison) -> str:
    estimate = (row.difference, row.ci_low, row.ci_high)
    if row.unit == "points":
        return estimate_text(estimate, signed=True)
    return str(distance_entry(estimate, row.unit, "+"))


def difference(conclusions: Conclusions, target: str, baseline: str, cell_id: str | None) -> str:
    if row := conclusions.comparison_of.get((target, baseline, cell_id)):
        return comparison_text(row) + (" *" if row.verdict in ("better", "worse") else "")
    return "–"


def _by_target(conclusions: Conclusions, cell_ids: list[str | None]) -> Iterator[list[str]]:
    """A label and its entries for each target, then for each difference from the first."""
    for target in conclusions.targets:
        yield [target, *(text_with_flags(conclusions, target, cell_id) for cell_id in cell_ids)]
    first, *others = conclusions.summary.manifest["groups"] or conclusions.targets
    for name in others:
        label = "difference" if len(conclusions.targets) == 2 else f"{name} − {first}"
        yield [label, *(difference(conclusions, name, first, cell_id) for cell_id in cell_ids)]


def side_by_side(conclusions: Conclusions, title: str, cell_ids: list[str]) -> Table:
    """Cells down, targets across."""
    columns = [["Cell", *cell_ids], *_by_target(conclusions, list(cell_ids))]
    header, *rows = (list(row) for row in zip(*columns, strict=True))
    return Table(title, header, rows)


def _grid(
    conclusions: Conclusions,
    title: str,
    corner: str,
    cells: dict[str, CellRecord],
    place: Callable[[str, CellRecord], tuple[str, str]],
) -> Table:
    at = {place(cell_id, cell): cell_id for cell_id, cell in cells.items()}
    if len(at) < len(cells):  # a user's suite varies something that the grid does not show
        return side_by_side(conclusions, title, list(cells))
    groups, columns = (list(dict.fromkeys(key[axis] for key in at)) for axis in (0, 1))
    rows = [
        [group, *row]
        for group in groups
        for row in _by_target(conclusions, [at.get((group, column)) for column in columns])
    ]
    return Table(title, [corner, "Target", *columns], rows, label_columns=2)


def _by_budget(cell_id: str, cell: CellRecord) -> tuple[str, str]:
    return cell["heading"], f"ε = {budget_text(cell['eps'] or 0, str(cell['norm']))}"


def _by_surrogate(cell_id: str, cell: CellRecord) -> tuple[str, str]:
    return str(cell["surrogate"]), cell_id.removeprefix(f"{cell['surrogate']}/")


def _by_severity(cell_id: str, cell: CellRecord) -> tuple[str, str]:
    return cell["parameters"]["kind"], f"Severity {cell['parameters']['severity']}"


def _kind(cell: CellRecord) -> str:
    if "averages" in cell:
        return "means"
    if "members" in cell or cell["figure"] == "distance":
        return "worst" if "members" in cell else "distance"
    if cell["threat"] != "white-box":
        return cell["threat"]
    is_grid = cell["eps"] is not None and cell["norm"] == DEFAULT_NORM
    return "by budget" if is_grid else str(cell["norm"])


def tables_by_kind(conclusions: Conclusions) -> list[Table]:
    kinds: dict[str, dict[str, CellRecord]] = {}
    for cell_id, cell in conclusions.summary.cells.items():
        kinds.setdefault(_kind(cell), {})[cell_id] = cell
    plain = {
        kind: " (plain top-1)" if any(c["figure"] == "top1" for c in cells.values()) else ""
        for kind, cells in kinds.items()
    }
    titles = {
        "none": "Clean accuracy" if conclusions.summary.labelled else "Clean, without labels",
        "worst": "Worst case, image by image",
        "distance": "Median smallest perturbation, of the images that are right when clean",
        "certified": "Certified accuracy of the smoothed model",
        "means": "Corruptions, over their severities",
        "transfer": "Transfer attacks",
        "query": "Query attacks",
        "by budget": f"White-box attacks, {THREATS[DEFAULT_NORM].title}",
        **{name: f"White-box attacks, {threat.title}" for name, threat in THREATS.items()},
        DEFAULT_NORM: "White-box attacks without a budget",
        "corruption": "Corruptions",
    }
    grids = {"transfer": ("Surrogate", _by_surrogate), "by budget": ("Attack", _by_budget)}
    grids["corruption"] = ("Corruption", _by_severity)
    return [
        _grid(conclusions, title + plain[kind], grids[kind][0], kinds[kind], grids[kind][1])
        if kind in grids
        else side_by_side(conclusions, title + plain[kind], list(kinds[kind]))
        for kind, title in titles.items()
        if kind in kinds
    ]


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)
