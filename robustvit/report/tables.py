"""Tables of accuracies, laid out like the paper's Tables 4 and 5."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from robustvit.report.content import Content
from robustvit.results.budgets import budget_text, distance_text
from robustvit.results.comparison import Comparison
from robustvit.results.manifest import CellRecord
from robustvit.results.statistics import Estimate, accuracy_text, estimate_text, median


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    label_columns: int = 1


def _estimate_text(estimate: Estimate, unit: str, sign: str = "") -> str:
    if unit == "points":
        return estimate_text(estimate, signed=True)
    low, high = (distance_text(end, unit, sign).removesuffix("/255") for end in estimate[1:])
    return f"{distance_text(estimate[0], unit, sign)} ({low} to {high})"


def comparison_text(row: Comparison) -> str:
    return _estimate_text((row.difference, row.ci_low, row.ci_high), row.unit, "+")


def entry(content: Content, target: str, cell_id: str | None) -> str:
    summary = content.summary
    if cell_id is None or (target, cell_id) not in summary.verdicts:
        return "–"
    result, cell, shown = (
        summary[target, cell_id],
        summary.cells[cell_id],
        summary.shown(target, cell_id),
    )
    if not result.complete:
        return f"unfinished ({result.n} of {summary.n})"
    if cell["figure"] == "distance":
        attacked = shown[summary.verdicts[target, cell_id].clean_correct]
        middle, low, high = median(attacked if len(attacked) else shown)
        text = _estimate_text((middle, max(low, 0), high), str(cell["norm"]))
    else:
        text = accuracy_text(100 * shown.mean(), result.n)
        if result.norm == "l2" and result.eps is None and result.median_distance is not None:
            text += f", L2 {result.median_distance:.2f}"
    text += f" UNRELIABLE: {result.errors} errors." * bool(result.errors)
    if reach := content.shortfall(target, cell_id):
        text += f" SHORT: steps reach {reach}."
    checks_by_advice: dict[str, list[str]] = {}
    for check, flag in content.flags_on(target, cell_id).items():
        checks_by_advice.setdefault(flag.advice, []).append(check)
    flags = (f" FLAG {', '.join(checks)}: {advice}." for advice, checks in checks_by_advice.items())
    return text + "".join(flags)


def difference(content: Content, target: str, baseline: str, cell_id: str | None) -> str:
    if row := content.comparison_of.get((target, baseline, cell_id)):
        return comparison_text(row) + " *" * (row.verdict in ("better", "worse"))
    return "–"


def _by_target(content: Content, cell_ids: list[str | None]) -> Iterator[list[str]]:
    """A label and its entries for each target, then for each difference from the first."""
    for target in content.targets:
        yield [target, *(entry(content, target, cell_id) for cell_id in cell_ids)]
    first, *others = content.summary.manifest["groups"] or content.targets
    for name in others:
        label = "difference" if len(content.targets) == 2 else f"{name} − {first}"
        yield [label, *(difference(content, name, first, cell_id) for cell_id in cell_ids)]


def side_by_side(content: Content, title: str, cell_ids: list[str]) -> Table:
    """Cells down, targets across."""
    columns = [["Cell", *cell_ids], *_by_target(content, list(cell_ids))]
    header, *rows = (list(row) for row in zip(*columns, strict=True))
    return Table(title, header, rows)


def _grid(
    content: Content,
    title: str,
    corner: str,
    cells: dict[str, CellRecord],
    place: Callable[[str, CellRecord], tuple[str, str]],
) -> Table:
    at = {place(cell_id, cell): cell_id for cell_id, cell in cells.items()}
    if len(at) < len(cells):  # a user's suite varies something that the grid does not show
        return side_by_side(content, title, list(cells))
    groups, columns = (list(dict.fromkeys(key[axis] for key in at)) for axis in (0, 1))
    rows = [
        [group, *row]
        for group in groups
        for row in _by_target(content, [at.get((group, column)) for column in columns])
    ]
    return Table(title, [corner, "Target", *columns], rows, label_columns=2)


def _by_budget(cell_id: str, cell: CellRecord) -> tuple[str, str]:
    has_steps = cell["attack"] not in ("fgsm", "autoattack", "fast") and cell["steps"]
    steps = f", {cell['steps']} steps" if has_steps else ""
    return cell["title"] + steps, f"ε = {budget_text(cell['eps'] or 0, str(cell['norm']))}"


def _by_surrogate(cell_id: str, cell: CellRecord) -> tuple[str, str]:
    return str(cell["surrogate"]), cell_id.removeprefix(f"{cell['surrogate']}/")


def _kind(cell: CellRecord) -> str:
    if "members" in cell or cell["figure"] == "distance":
        return "worst" if "members" in cell else "distance"
    if cell["threat"] != "white-box":
        return cell["threat"]
    return "ball" if cell["eps"] is not None and cell["norm"] == "linf" else str(cell["norm"])


def paper_tables(content: Content) -> list[Table]:
    kinds: dict[str, dict[str, CellRecord]] = {}
    for cell_id, cell in content.summary.cells.items():
        kinds.setdefault(_kind(cell), {})[cell_id] = cell
    plain = {
        kind: " (plain top-1)" if any(c["figure"] == "top1" for c in cells.values()) else ""
        for kind, cells in kinds.items()
    }
    titles = {
        "none": "Clean accuracy" if content.summary.labelled else "Clean, without labels",
        "worst": "Worst case, image by image",
        "distance": "Median smallest perturbation, of the images that are right when clean",
        "transfer": "Transfer attacks",
        "query": "Query attacks",
        "ball": "White-box attacks, L∞",
        "linf": "White-box attacks, L∞ without a bound",
        "l2": "White-box attacks, L2",
        "patch": "White-box attacks on one patch",
    }
    grids = {"transfer": ("Surrogate", _by_surrogate), "ball": ("Attack", _by_budget)}
    return [
        _grid(content, title + plain[kind], grids[kind][0], kinds[kind], grids[kind][1])
        if kind in grids
        else side_by_side(content, title + plain[kind], list(kinds[kind]))
        for kind, title in titles.items()
        if kind in kinds
    ]
