"""The size, fonts, colours and legend that all plots share."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import fill
from typing import TYPE_CHECKING, Any

from robustvit.reporting.tables import one_line
from robustvit.utils.files import as_utf8

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WIDTH_IN_INCHES = 5.5
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#777777", "#F0E442")


@contextmanager
def style() -> Iterator[None]:
    from matplotlib import rc_context  # slow to import

    # Conferences refuse the Type 3 fonts that matplotlib embeds by default.
    settings: Any = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42}
    with rc_context(settings | {"font.size": 10}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def new_figure(height: float, names: list[str]) -> tuple[Figure, Any, int]:
    """With room above it for a legend of `names`, and that legend's number of columns."""
    from robustvit.reporting.figure import NotebookFigure

    columns = max(min(68 // (max(map(len, names), default=0) + 7), len(names)), 1)
    size = (WIDTH_IN_INCHES, height + 0.22 * -(-len(names) // columns))
    figure = NotebookFigure(figsize=size, layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    return figure, axes, columns


def add_legend(figure: Figure, handles: list[Any], names: list[str], columns: int) -> None:
    # Without the space, a leading underscore would hide a name.
    texts = [f" {fill(as_utf8(one_line(name)), 56)}" for name in names]
    if handles:
        figure.legend(handles, texts, loc="outside upper center", ncols=columns, frameon=False)


def colour_of(at: int, count: int) -> Any:
    from matplotlib import colormaps

    return COLOURS[at] if count <= len(COLOURS) else colormaps["turbo"](at / (count - 1))
