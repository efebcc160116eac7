"""Tables and sentences that fit the terminal, or 80 columns in a pipe."""

import re
import sys
import textwrap
from collections.abc import Iterable
from io import StringIO
from shutil import get_terminal_size

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from robustvit.analysis.conclusions import Conclusions
from robustvit.reporting.entries import Footnotes, full_text, over_seeds
from robustvit.reporting.method import about_top1, caption, general_cautions
from robustvit.reporting.tables import Table, difference, one_line
from robustvit.reporting.verdict import verdict

PIPE_WIDTH, GAP = 80, 2
# In a table that is too wide, longer names take several lines.
LABEL_WIDTH, TITLE_WIDTH = 24, 12
INTERVAL = re.compile(r" \(([^)]*)\),? ?")
RULE_UNDER_HEADER = box.Box("    \n    \n ── \n    \n    \n    \n    \n    \n")


def screen_width() -> int:
    return max(get_terminal_size().columns, 40) if sys.stdout.isatty() else PIPE_WIDTH


def wrapped(text: str, width: int, indent: str = "") -> str:
    """A path or an option is never broken."""
    width = max(width - (cell_len(text) - len(text)), width // 2)  # some letters take two cells
    whole = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(one_line(text), width, subsequent_indent=indent, **whole)  # type: ignore[arg-type]


def table_text(table: Table, width: int) -> str:
    """If it is too wide, intervals go under their figures, and further columns into blocks."""
    columns = [
        list(map(one_line, column)) for column in zip(table.header, *table.rows, strict=True)
    ]
    labels, widths = table.label_columns, list(map(_widest, columns))
    if _total(widths) > width:
        for column in columns[labels:]:
            column[1:] = (_stacked(text) for text in column[1:])
        widths = _narrowed(columns, labels, width)
    found = [list(range(labels))]
    for at in range(labels, len(columns)):
        if len(found[-1]) > labels and _total([widths[each] for each in (*found[-1], at)]) > width:
            found.append(list(range(labels)))
        found[-1].append(at)
    drawn = (_drawn([(columns[at], widths[at]) for at in block], labels) for block in found)
    return "\n\n".join([wrapped(table.title, width), *drawn]) + "\n"


def _stacked(text: str) -> str:
    """With its interval on a line of its own, and a mark of significance beside the figure."""
    text = f"* {text.removesuffix(' *')}" if text.endswith(") *") else text
    return INTERVAL.sub(r"\n\1\n", text).rstrip()


def _widest(texts: Iterable[str]) -> int:
    return max((cell_len(line) for text in texts for line in text.splitlines()), default=1)


def _total(widths: list[int]) -> int:
    return sum(widths) + GAP * (len(widths) - 1)


def _narrowed(columns: list[list[str]], labels: int, width: int) -> list[int]:
    """As narrow as the figures allow. Names then get back the room that is left."""
    wanted = list(map(_widest, columns))
    widths = [min(each, LABEL_WIDTH, width // (labels + 1)) for each in wanted[:labels]]
    widths += [max(_widest(c[1:]), min(_widest(c[:1]), TITLE_WIDTH)) for c in columns[labels:]]
    if 0 < (excess := _total(widths) - width) <= widths[0] - TITLE_WIDTH:
        widths[0] -= excess  # better than a second block
    for at in sorted(range(len(widths)), key=lambda at: wanted[at] - widths[at]):
        widths[at] = min(wanted[at], widths[at] + max(width - _total(widths), 0))
    return widths


def _drawn(columns: list[tuple[list[str], int]], labels: int) -> str:
    drawn = rich.table.Table(
        box=RULE_UNDER_HEADER, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
    )
    for at, (texts, width) in enumerate(columns):
        justify = "left" if at < labels else "right"
        drawn.add_column(_folded(texts[0], width), justify=justify, width=width, overflow="fold")  # type: ignore[arg-type]
    for row in zip(
        *([_folded(text, width) for text in texts[1:]] for texts, width in columns), strict=True
    ):
        drawn.add_row(*row)
    page = StringIO()
    Console(file=page, width=10_000, color_system=None, force_jupyter=False).print(drawn)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def _folded(text: str, width: int) -> Text:
    """A long name breaks after one of its signs."""
    lines = [""]
    for piece in re.split(r"(?<=[-/:_ ])", text) if _widest([text]) > width else [text]:
        if lines[-1] and cell_len(lines[-1] + piece.rstrip()) > width:
            lines.append("")
        lines[-1] += piece
    return Text("\n".join(line.rstrip() for line in lines))


def print_table(table: Table) -> None:
    print(table_text(table, screen_width()))


def _notes(notes: Iterable[str], width: int) -> list[str]:
    return [wrapped(f"Note: {note}", width, "  ") for note in dict.fromkeys(notes)]


def print_notes(notes: Iterable[str]) -> None:
    for note in _notes(notes, screen_width()):
        print(note)


def summary_text(conclusions: Conclusions, width: int) -> str:
    """Cells down and targets or groups across, then the footnotes, verdict and notes."""
    summary, footnotes = conclusions.summary, Footnotes(conclusions, advises=True)

    def marked(targets: list[str], cell: str) -> str:
        marks = ",".join(footnotes.marks_of_any(targets, cell))
        if len(targets) > 1:
            text = str(over_seeds(summary, targets, cell))
        else:
            text = full_text(summary, targets[0], cell)
        return (f"[{marks}] " if marks else "") + text

    header, sides = ["Cell", *conclusions.sides], conclusions.sides.values()
    rows = [[cell, *(marked(side, cell) for side in sides)] for cell in summary.leading_cells]
    # More differences than one would crowd the figures out. The report has them all.
    if has_difference := len(conclusions.sides) == 2:
        first, second = conclusions.sides
        header.append(f"{second} − {first}" if summary.manifest["groups"] else "difference")
        for row in rows:
            row.append(difference(conclusions, second, first, row[0]))
    title = f"{caption(summary, has_difference, shows_groups=True)} {about_top1(summary)}".rstrip()
    lines = [table_text(Table(title, header, rows), width)]
    if notes := footnotes.by_letter():
        lines += [*(wrapped(f"[{mark}] {text}", width, "    ") for mark, text in notes.items()), ""]
    lines += [wrapped(line, width, "  ") for line in verdict(conclusions)]
    return "\n".join(lines + _notes(general_cautions(conclusions), width))


def print_summary(conclusions: Conclusions) -> None:
    print(summary_text(conclusions, screen_width()))
    print(f"Report: {conclusions.summary.folder / 'report.html'}")
