"""Attacks whose steps end short of their budget. Their figures say little about that budget."""

import math

from robustvit.results.budgets import budget_text
from robustvit.results.manifest import CellRecord


def falls_short(cell: CellRecord) -> bool:
    return cell["reach"] is not None and cell["reach"] < (cell["eps"] or 0) * (1 - 1e-6)


def is_the_papers(cell: CellRecord) -> bool:
    """Jigsaw-ViT's PGD-5 and PGD-7 at 16/255, which are kept so that tables can be compared."""
    step = cell["parameters"].get("step_size", 0)
    return (
        (cell["attack"], cell["threat"], cell["eps"]) == ("pgd", "white-box", 16 / 255)
        and cell["steps"] in (5, 7)
        and any(math.isclose(step, published) for published in (2 / 255, 2 / 225))
    )


def reach_text(cell: CellRecord) -> str:
    reach, norm = cell["reach"] or 0, cell["norm"] or ""
    in_255ths = budget_text(cell["eps"] or 0, norm).endswith("/255")
    return f"{255 * reach:.3g}/255" if in_255ths else f"{reach:.3g}"
