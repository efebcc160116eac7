"""A matplotlib figure that a notebook shows, although pyplot does not know it."""

from io import BytesIO

from matplotlib.figure import Figure


class NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        self.savefig(stream := BytesIO(), format="png", dpi=110)
        return stream.getvalue()
