"""What a report says, apart from any format: tables like the paper's Tables 4 and 5."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from robustvit.results.budgets import budget_text
from robustvit.results.statistics import accuracy_text
from robustvit.results.summary import Result, Summary

Cell = dict[str, Any]


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    label_columns: int = 1


def figure(result: Result, cell: Cell) -> float | None:
    """The accuracy that this cell shows, once it is finished."""
    return result.top1 if cell["figure"] == "top1" else result.accuracy


def entry(summary: Summary, target: str, cell_id: str | None) -> str:
    if cell_id is None or (target, cell_id) not in summary.verdicts:
        return "–"
    result, cell = summary[target, cell_id], summary.manifest["cells"][cell_id]
    shown = figure(result, cell)
    if shown is None:
        return f"unfinished ({result.n} of {summary.n})"
    text = accuracy_text(shown, result.n)
    if result.norm == "l2" and result.median_distance is not None:
        text += f", L2 {result.median_distance:.2f}"
    return text + (f" UNRELIABLE: {result.errors} errors" if result.errors else "")


def difference(summary: Summary, target: str, baseline: str, cell_id: str | None) -> str:
    if cell_id is None or any((t, cell_id) not in summary.verdicts for t in (target, baseline)):
        return "–"
    cell = summary.manifest["cells"][cell_id]
    ours, theirs = (figure(summary[t, cell_id], cell) for t in (target, baseline))
    return "–" if ours is None or theirs is None else f"{ours - theirs:+.1f}"


def _by_target(summary: Summary, cell_ids: list[str | None]) -> Iterator[list[str]]:
    """A label and its entries for each target, then for each difference from the first."""
    first, *others = summary.manifest["asked"]
    for target in (first, *others):
        yield [target, *(entry(summary, target, cell_id) for cell_id in cell_ids)]
    for target in others:
        label = "difference" if len(others) == 1 else f"{target} − {first}"
        yield [label, *(difference(summary, target, first, cell_id) for cell_id in cell_ids)]


def side_by_side(summary: Summary, title: str, cell_ids: list[str]) -> Table:
    """Cells down, targets across."""
    columns = [["Cell", *cell_ids], *_by_target(summary, list(cell_ids))]
    header, *rows = (list(row) for row in zip(*columns, strict=True))
    return Table(title, header, rows)


def _grid(
    summary: Summary,
    title: str,
    corner: str,
    cells: dict[str, Cell],
    place: Callable[[str, Cell], tuple[str, str]],
) -> Table:
    at = {place(cell_id, cell): cell_id for cell_id, cell in cells.items()}
    if len(at) < len(cells):  # a user's suite varies something that the grid does not show
        return side_by_side(summary, title, list(cells))
    groups, columns = (list(dict.fromkeys(key[axis] for key in at)) for axis in (0, 1))
    rows = [
        [group, *row]
        for group in groups
        for row in _by_target(summary, [at.get((group, column)) for column in columns])
    ]
    return Table(title, [corner, "Target", *columns], rows, label_columns=2)


def _by_budget(cell_id: str, cell: Cell) -> tuple[str, str]:
    has_steps = cell["attack"] not in ("fgsm", "autoattack") and cell["steps"]
    steps = f", {cell['steps']} steps" if has_steps else ""
    return cell["title"] + steps, f"ε = {budget_text(cell['eps'])}"


def _by_surrogate(cell_id: str, cell: Cell) -> tuple[str, str]:
    return cell["surrogate"], cell_id.removeprefix(f"{cell['surrogate']}/")


def paper_tables(summary: Summary) -> list[Table]:
    groups: dict[str, dict[str, Cell]] = {}
    for cell_id, cell in summary.manifest["cells"].items():
        unbounded = cell["threat"] == "white-box" and cell["eps"] is None
        kind = "unbounded" if unbounded else cell["threat"]
        groups.setdefault(kind, {})[cell_id] = cell
    tables = [side_by_side(summary, "Clean accuracy", list(groups["none"]))]
    if cells := groups.get("transfer"):
        plain = any(cell["figure"] == "top1" for cell in cells.values())
        title = "Transfer attacks" + (" (plain top-1)" if plain else "")
        tables.append(_grid(summary, title, "Surrogate", cells, _by_surrogate))
    if cells := groups.get("query"):
        tables.append(side_by_side(summary, "Query attacks", list(cells)))
    if cells := groups.get("white-box"):
        tables.append(_grid(summary, "White-box attacks, L∞", "Attack", cells, _by_budget))
    if cells := groups.get("unbounded"):
        tables.append(side_by_side(summary, "White-box attacks, L2", list(cells)))
    return tables
