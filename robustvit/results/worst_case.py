"""Group cells into threat models. An image withstands one only if it withstands all its attacks."""

from typing import Any

from robustvit.results.budgets import budget_label

Cell = dict[str, Any]
# Whoever has the gradients can also make queries, and craft on a surrogate.
ATTACKS_OPEN_TO = {
    "white-box": ("white-box", "query", "transfer"),
    "query": ("query",),
    "transfer": ("transfer",),
}


def is_unbounded(cell: Cell) -> bool:
    """The audit's attack that may change everything. It tests the gradients, not the model."""
    return (cell["norm"], cell["eps"]) == ("linf", 1)


def threat_models(cells: dict[str, Cell]) -> dict[str, Cell]:
    """A cell for each kind of access and budget that has several attacks within it."""
    found: dict[str, Cell] = {}
    for cell in cells.values():
        if not cell["eps"] or is_unbounded(cell):
            continue
        threat, norm, eps = cell["threat"], cell["norm"], cell["eps"]
        members = [
            name
            for name, other in cells.items()
            if other["norm"] == norm
            and 0 < (other["eps"] or 0) <= eps
            and other["threat"] in ATTACKS_OPEN_TO[threat]
        ]
        if len(members) > 1:
            found[f"worst/{threat}-{norm}-{budget_label(eps, norm)}"] = cell | {
                **{"attack": "worst case", "title": "Worst case", "figure": "robust"},
                **{"surrogate": None, "steps": None, "parameters": {}, "members": members},
            }
    return found
