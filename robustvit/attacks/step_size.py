"""The step size that an attack takes when the suite gives none."""

USUAL_STEP = 2 / 255


def step_for(eps: float, steps: int, usual: float = USUAL_STEP) -> float:
    """The `usual` step if it suits the budget `eps`, and else one that follows the budget.

    A step suits if `steps` of them pass the bound with room to spare, and none is too coarse.
    """
    goes_far = usual * steps >= min(1.25, steps) * eps * (1 - 1e-9)
    if goes_far and (usual <= eps / 2 or steps <= 2):
        return usual
    return min(max(eps / 4, 2.5 * eps / steps), eps)
