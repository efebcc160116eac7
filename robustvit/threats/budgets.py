"""How budgets and distances are written, and how they compare across threat models."""

from robustvit.threats.base import THREATS

# The parameters of an attack that are distances.
DISTANCE_KEYS = ("eps", "step_size")


def budget_label(value: float, norm: str) -> str:
    """For a cell's id: 8 for 8/255, and 0.031 for 0.031."""
    return budget_text(value, norm).partition("/")[0]


def budget_text(value: float, norm: str) -> str:
    scale = THREATS[norm].scale
    is_whole = scale > 1 and value and abs(value * scale - round(value * scale)) < 1e-9
    return f"{round(value * scale)}/{scale}" if is_whole else f"{value:.6g}"


def distance_text(value: float, norm: str, sign: str = "") -> str:
    scale = THREATS[norm].scale
    return f"{scale * value:{sign}.3g}" + (f"/{scale}" if scale > 1 else "")


def is_unbounded(norm: str | None, eps: float | None) -> bool:
    """Whether the budget allows any image at all. Such an attack tests the gradients."""
    return norm is not None and eps == THREATS[norm].max_distance


def largest_distance_within(eps: float, norm: str, measured_in: str, values: int) -> float:
    """Up to which length in `measured_in` a perturbation of `values` values is within `eps`."""
    wanted, measured = THREATS[norm].order, THREATS[measured_in].order
    if wanted == measured:
        return eps
    if 0 in (wanted, measured):  # a count of pixels and a length say nothing of each other
        return 0.0
    return eps / values ** max(1 / wanted - 1 / measured, 0)  # Hölder's inequality
