"""Attacks whose steps end short of their budget. Their figures say little about that budget."""

from robustvit.runs.manifest import CellRecord
from robustvit.threats.budgets import budget_text, distance_text


def falls_short(cell: CellRecord) -> bool:
    return cell["reach"] is not None and cell["reach"] < (cell["eps"] or 0) * (1 - 1e-6)


def reach_text(cell: CellRecord) -> str:
    """How far its steps go, in the units in which its budget is written."""
    reach, norm = cell["reach"] or 0, str(cell["norm"])
    is_fraction = "/" in budget_text(cell["eps"] or 0, norm)
    return distance_text(reach, norm) if is_fraction else f"{reach:.3g}"
