"""Tables for the terminal."""

from collections.abc import Iterable

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from robustvit.analysis.conclusions import Conclusions
from robustvit.analysis.summary import Summary
from robustvit.reporting.method import about_top1, caption, cautions
from robustvit.reporting.tables import Table, one_line, side_by_side
from robustvit.reporting.verdict import verdict


def print_table(table: Table) -> None:
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for at, title in enumerate(table.header):
        justify = "left" if at < table.label_columns else "right"
        drawn.add_column(Text(one_line(title)), justify=justify, overflow="fold")  # type: ignore[arg-type]
    for row in table.rows:
        drawn.add_row(*(Text(one_line(text)) for text in row))
    # A pipe has no width to fit.
    console = Console() if Console().is_terminal else Console(width=1000)
    console.print(Text(one_line(table.title)), soft_wrap=True)
    console.print(drawn)


def print_notes(notes: Iterable[str]) -> None:
    for note in dict.fromkeys(notes):
        print(one_line(f"Note: {note}"))


def print_summary(summary: Summary) -> None:
    conclusions = Conclusions(summary)
    title = f"{caption(summary)} {about_top1(summary)}".rstrip()
    print_table(side_by_side(conclusions, title, list(summary.cells)))
    for line in verdict(conclusions):
        print(one_line(line))
    print_notes(cautions(conclusions))
    print(f"Report: {summary.folder / 'report.md'}, and report.html beside it")
