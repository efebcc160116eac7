"""Worst cases: an image counts as robust only if no attack within a budget has fooled it."""

import math

from robustvit.runs.manifest import CLEAN_CELL, CellRecord, ModelRecord, is_attack
from robustvit.threats.budgets import budget_label, is_unbounded, largest_distance_within

# Whoever has the gradients can also make queries, and craft on a surrogate.
ATTACKS_OPEN_TO = {
    "white-box": ("white-box", "query", "transfer"),
    "query": ("query",),
    "transfer": ("transfer",),
}
# A stored distance is a fp32 number.
DISTANCE_TOLERANCE = 2e-7


def worst_case_cells(cells: dict[str, CellRecord]) -> dict[str, CellRecord]:
    """A cell for each kind of access and budget on which several attacks bear."""
    found: dict[str, CellRecord] = {}
    for cell in cells.values():
        threat, norm, eps = cell["threat"], cell["norm"], cell["eps"]
        if not (eps and norm and is_attack(cell)) or is_unbounded(norm, eps):
            continue
        name = f"worst/{threat}-{norm}-{budget_label(eps, norm)}"
        allowed = {n: c for n, c in cells.items() if c["threat"] in ATTACKS_OPEN_TO[threat]}
        alike = {n: c for n, c in allowed.items() if c["norm"] == norm}
        members = [n for n, c in alike.items() if 0 < (c["eps"] or 0) <= eps]
        if len(members) + sum(other["eps"] is None for other in alike.values()) > 1:
            # The smallest perturbations speak to every budget.
            members += [n for n, c in alike.items() if c["figure"] == "distance"]
            others = [n for n in allowed if n not in members]
            found[name] = CLEAN_CELL | {
                "attack": "worst case",
                "title": "Worst case",
                "threat": threat,
            }
            found[name] |= {"norm": norm, "eps": eps, "members": members, "others": others}
    return found


def distance_limit(worst: CellRecord, source: CellRecord, target: ModelRecord) -> float:
    """Up to which distance, as `source` measures it, a success is within the budget of `worst`."""
    shape, eps = target["preprocessing"], (worst["eps"] or 0) + DISTANCE_TOLERANCE
    values = shape["channels"] * math.prod(shape["size"])
    return largest_distance_within(eps, str(worst["norm"]), str(source["norm"]), values)
