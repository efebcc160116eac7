"""The table for a paper: a row for each model, and a column for each attack."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from robustvit.analysis.comparison import is_comparable
from robustvit.analysis.conclusions import Conclusions
from robustvit.errors import RobustvitError, some_of, suggestion
from robustvit.reporting.corruptions import about_mce
from robustvit.reporting.entries import Entry, Footnotes, over_seeds
from robustvit.reporting.headings import Heading, headings
from robustvit.runs.manifest import is_attack
from robustvit.threats.base import DEFAULT_NORM, THREATS
from robustvit.threats.budgets import is_unbounded
from robustvit.utils.patterns import matching


@dataclass(frozen=True)
class Column:
    heading: Heading
    # One for each model.
    entries: list[Entry]


@dataclass(frozen=True)
class PaperTable:
    models: list[str]
    columns: list[Column]
    caption: str
    footnotes: dict[str, str]


def paper_table(
    conclusions: Conclusions,
    columns: Sequence[str] = (),
    models: Mapping[str, str] | None = None,
    intervals: bool = False,
    caption: str | None = None,
) -> PaperTable:
    """The arguments are those of `Results.table`."""
    if name := next((name for name in models or () if name not in conclusions.sides), None):
        raise RobustvitError(f"the run has no model {name}; {suggestion(name, conclusions.sides)}")
    models = models or {name: name for name in conclusions.sides}
    sides, footnotes = [conclusions.sides[name] for name in models], Footnotes(conclusions)
    filled = [
        Column(heading, _entries(conclusions, sides, heading.cell, footnotes, intervals))
        for heading in _chosen(conclusions, columns)
    ]
    if caption is None:
        caption = _caption(conclusions, filled, intervals, sides)
    return PaperTable(list(models.values()), filled, caption, footnotes.by_letter())


def _chosen(conclusions: Conclusions, patterns: Sequence[str]) -> list[Heading]:
    cells = conclusions.summary.cells
    known = headings(cells).values()
    if not patterns:  # an attack without a bound only tests the gradients
        leading = conclusions.summary.leading_cells
        bounded = {n for n, c in leading.items() if not is_unbounded(c["norm"], c["eps"])}
        return [heading for heading in known if heading.cell in bounded]
    chosen = []
    whole = {text for heading in known for text in (heading.cell, heading.title)}
    for pattern in (p.strip() for t in patterns for p in ([t] if t in whole else t.split(","))):
        found = [h for h in known if pattern in (h.cell, h.title)]
        found = found or [
            h for h in known if matching([h.cell.lower(), h.name.lower()], [pattern.lower()])
        ]
        # PGD stands for PGD-5 and PGD-7.
        found = found or [h for h in known if h.name.lower().rpartition("-")[0] == pattern.lower()]
        if not found:
            names = some_of(dict.fromkeys([*(h.name for h in known), *cells]), 40)
            raise RobustvitError(f"the column {pattern} matches none of {names}")
        chosen += found
    return list(dict.fromkeys(chosen))


def _entries(
    conclusions: Conclusions,
    sides: list[list[str]],
    cell: str,
    footnotes: Footnotes,
    intervals: bool,
) -> list[Entry]:
    summary, entries = conclusions.summary, []
    for targets in sides:
        found = over_seeds(summary, targets, cell)
        marks = footnotes.marks_of_any(targets, cell)
        entries.append(replace(found, interval=found.interval if intervals else "", marks=marks))
    present = [
        (each, targets) for each, targets in zip(entries, sides, strict=True) if each.estimate
    ]
    if len({each.text for each, _ in present}) < 2 or any(each.is_unfinished for each in entries):
        return entries
    best = min if summary.cells[cell]["figure"] == "error" else max
    top = best(present, key=lambda pair: pair[0].estimate or ())[0].text
    is_top = [each.text == top for each in entries]
    leaders = [
        target for side, leads in zip(sides, is_top, strict=True) if leads for target in side
    ]
    # A figure that may be too high, or that faced fewer attacks, is not praised.
    is_fair = is_comparable(summary, [target for _, side in present for target in side], cell)
    if not is_fair or any(conclusions.is_doubted(target, cell) for target in leaders):
        return entries
    return [replace(each, is_best=leads) for each, leads in zip(entries, is_top, strict=True)]


def _caption(
    conclusions: Conclusions, columns: list[Column], intervals: bool, sides: list[list[str]]
) -> str:
    summary = conclusions.summary
    cells = [summary.cells[column.heading.cell] for column in columns]
    what = "Accuracy" if summary.labelled else "Agreement with each model's clean predictions"
    text = f"{what} (%) on {summary.n:,} images"
    if any(len(targets) > 1 for targets in sides):
        text += ", as the mean and standard deviation over seeds"
    elif intervals:
        text += ", with 95% intervals"
    sentences = [text]
    if any(cell["norm"] == DEFAULT_NORM and cell["eps"] for cell in cells):
        has_others = any(cell["norm"] != DEFAULT_NORM and cell["eps"] for cell in cells)
        unless = " unless marked" if has_others else ""
        sentences.append(f"Budgets are in {THREATS[DEFAULT_NORM].title}{unless}")
    if any("members" in cell for cell in cells):
        sentences.append("Worst: images that withstand every attack within the budget")
    if any(cell["threat"] == "certified" for cell in cells):
        sentences.append("Certified: a lower bound for the smoothed model, at the L2 radius r")
    if any(cell["threat"] == "corruption" for cell in cells):
        is_generated = summary.manifest["data"].get("corruptions") == "generated"
        what = "Generated corruptions" if is_generated else "Corruptions"
        has_means = any("averages" in cell for cell in cells)
        sentences.append(
            f"{what} show top-1" + (", averaged over five severities" if has_means else "")
        )
    if any(cell["figure"] == "error" for cell in cells):
        sentences.append(about_mce(summary))
    if any(cell["figure"] == "top1" and is_attack(cell) for cell in cells):
        sentences.append("Attacks that return their last point show plain top-1 on it")
    if any(target["kept"] for target in summary.manifest["targets"].values()):
        sentences.append("Only the data's classes compete")
    if any(each.is_best for column in columns for each in column.entries):
        sentences.append("The best is in bold")
    return ". ".join(sentences) + "."
