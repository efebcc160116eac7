"""Group cells into threat models. An image withstands one only if no attack fooled it within it."""

import math

from robustvit.results.budgets import budget_label
from robustvit.results.manifest import CellRecord, ModelRecord

# Whoever has the gradients can also make queries, and craft on a surrogate.
ATTACKS_OPEN_TO = {
    "white-box": ("white-box", "query", "transfer"),
    "query": ("query",),
    "transfer": ("transfer",),
}
# A stored distance is a fp32 number.
DISTANCE_TOLERANCE = 2e-7


def is_unbounded(cell: CellRecord) -> bool:
    """The audit's attack that may change everything. It tests the gradients, not the model."""
    return (cell["norm"], cell["eps"]) == ("linf", 1)


def threat_models(cells: dict[str, CellRecord]) -> dict[str, CellRecord]:
    """A cell for each kind of access and budget on which several attacks bear."""
    found: dict[str, CellRecord] = {}
    for cell in cells.values():
        threat, norm, eps = cell["threat"], cell["norm"], cell["eps"]
        if not (eps and norm) or is_unbounded(cell):
            continue
        name = f"worst/{threat}-{norm}-{budget_label(eps, norm)}"
        allowed = {n: c for n, c in cells.items() if c["threat"] in ATTACKS_OPEN_TO[threat]}
        alike = {n: c for n, c in allowed.items() if c["norm"] == norm}
        members = [n for n, c in alike.items() if 0 < (c["eps"] or 0) <= eps]
        if len(members) + sum(other["eps"] is None for other in alike.values()) > 1:
            # The smallest perturbations speak to every budget.
            members += [n for n, c in alike.items() if c["figure"] == "distance"]
            worst = found[name] = cell.copy()
            worst.update({"attack": "worst case", "title": "Worst case", "figure": "robust"})
            worst.update({"surrogate": None, "steps": None, "reach": None, "parameters": {}})
            worst["adaptive"] = False
            worst.update({"members": members, "others": [n for n in allowed if n not in members]})
    return found


def distance_limit(worst: CellRecord, source: CellRecord, target: ModelRecord) -> float:
    """Up to which distance, as `source` measures it, a success is within the budget of `worst`."""
    limit = (worst["eps"] or 0) + DISTANCE_TOLERANCE
    if (source["norm"], worst["norm"]) != ("linf", "l2"):  # no L∞ distance exceeds the L2 one
        return limit
    shape = target["preprocessing"]
    return limit / math.sqrt(shape["channels"] * math.prod(shape["size"]))
