"""Split the paper's table into blocks of columns that fit a page. Widths are in ems."""

from itertools import groupby

from robustvit.reporting.paper import Column, PaperTable

COLUMN_GAP = 0.9
# Intervals and footnote marks are set smaller.
SMALL = 0.8
# A model's name wraps rather than take more of the width than this.
MAX_SHARE_OF_NAMES = 0.42


def text_width(text: str) -> float:
    """In Computer Modern, which is wider than the Times of most conferences."""

    def width(letter: str) -> float:
        if letter in " .,:-()fijlrt":
            return 0.36
        if letter in "MWmw%" or ord(letter) > 0x2E80:
            return 1.0
        return 0.77 if letter.isupper() or letter in "=±+∞" else 0.54

    return sum(map(width, text))


def names_width(table: PaperTable, page: float) -> float:
    return min(max(map(text_width, ["Model", *table.models])), MAX_SHARE_OF_NAMES * page)


def by_group(columns: list[Column]) -> list[tuple[str, list[Column]]]:
    return [(name, list(run)) for name, run in groupby(columns, lambda c: c.heading.group)]


def columns_width(columns: list[Column]) -> float:
    return sum(
        max(text_width(group) + COLUMN_GAP, sum(map(_column_width, members)))
        for group, members in by_group(columns)
    )


def _column_width(column: Column) -> float:
    figures = (1.1 * text_width(e.figure) + 0.6 * len(e.marks) for e in column.entries)  # in bold
    intervals = (SMALL * text_width(f"({e.interval})") for e in column.entries)
    return max(text_width(column.heading.name), *figures, *intervals) + COLUMN_GAP


def blocks(table: PaperTable, page: float) -> list[list[Column]]:
    """A group of columns stays together, unless it is too wide even alone."""
    room, found = page - names_width(table, page), [list[Column]()]
    for _, members in by_group(table.columns):
        beside = found[-1] if len(found[-1]) == 1 else []  # no column should be left alone
        is_whole = columns_width(beside + members) <= room
        for piece in [members] if is_whole else ([member] for member in members):
            if found[-1] and columns_width(found[-1] + piece) > room:
                found.append([])
            found[-1] += piece
    return found
