"""A grid of pictures under column titles, saved as one PNG file."""

import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from robustvit.errors import RobustvitError
from robustvit.reporting.tables import one_line
from robustvit.utils.files import as_utf8, atomic_write

MAX_IMAGES = 64
INCHES_A_PANEL, DOTS_AN_INCH, MAX_DOTS = 1.9, 130, 16_000


@dataclass(frozen=True)
class Panel:
    """C×H×W pixels in [0,1], or an H×W map, which is coloured from its least to its most."""

    values: np.ndarray
    caption: str = ""
    # Areas to mark in red: left, top, width and height, in pixels.
    marks: Sequence[tuple[int, int, int, int]] = ()
    # Column, row and text.
    words: Sequence[tuple[float, float, str]] = ()


def check_count(count: int, option: str) -> None:
    if not 1 <= count <= MAX_IMAGES:
        raise RobustvitError(f"{option} is from 1 to {MAX_IMAGES}, the most that one picture holds")


def _wrapped(text: str, width: int) -> str:
    text = as_utf8(one_line(text))
    words = (word if len(word) <= width else "…" + word[1 - width :] for word in text.split())
    return textwrap.fill(" ".join(words), width, max_lines=3, placeholder="…")


def draw_sheet(
    path: Path,
    titles: Sequence[str],
    rows: Sequence[Sequence[Panel]],
    legend: str = "",
    scale: float = 1,
) -> None:
    from matplotlib import rc_context  # slow to import
    from matplotlib.figure import Figure

    side, letters = INCHES_A_PANEL * scale, int(27 * scale)
    tallest = max(np.divide(*row[0].values.shape[-2:]) for row in rows)
    size = (side * len(titles), (side * min(tallest, 1.5) + 0.25) * len(rows) + 0.6)
    with (
        rc_context({"text.parse_math": False, "font.size": 8, "hatch.linewidth": 0.5}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=size, layout="compressed")
        grid = figure.subplots(len(rows), len(titles), squeeze=False)
        for axes in grid.flat:
            axes.set(xticks=[], yticks=[], frame_on=False)
        for axes, title in zip(grid[0], titles, strict=True):
            axes.set_title(_wrapped(title, letters - 3), fontsize=9, fontweight="bold")
        for line, panels in zip(grid, rows, strict=True):
            for axes, panel in zip(line, panels, strict=False):
                _draw(axes, panel)
                axes.set_xlabel(_wrapped(panel.caption, letters))
        figure.supxlabel(textwrap.fill(legend, letters * len(titles)), fontsize=8)
        with atomic_write(path) as stream:
            dots = min(DOTS_AN_INCH, MAX_DOTS / max(size))
            figure.savefig(stream, format="png", dpi=dots, bbox_inches="tight")


def _draw(axes: Any, panel: Panel) -> None:
    from matplotlib.patches import Rectangle

    values = panel.values
    if values.ndim == 2:
        axes.imshow(values, cmap="inferno", interpolation="nearest")
    else:
        axes.imshow(np.broadcast_to(values, (3, *values.shape[1:])).transpose(1, 2, 0).clip(0, 1))
    for left, top, width, height in panel.marks:
        veil = {"facecolor": (1, 0, 0, 0.3), "edgecolor": "white", "linewidth": 0.5, "hatch": "///"}
        axes.add_patch(Rectangle((left - 0.5, top - 0.5), width, height, **veil))  # type: ignore[arg-type]
    plate = {"facecolor": "black", "alpha": 0.55, "pad": 1, "linewidth": 0}
    for column, row, text in panel.words:
        style = {"color": "white", "ha": "center", "va": "center", "fontsize": 7, "bbox": plate}
        axes.text(column, row, _wrapped(text, 16), clip_on=True, **style)
