"""The step size that an attack takes when the suite gives none, and how a step falls."""

import math

import torch
from torch import Tensor

USUAL_STEP = 2 / 255


def step_for(eps: float, steps: int, usual: float = USUAL_STEP) -> float:
    """The `usual` step if it suits the budget `eps`, and else one that follows the budget.

    A step suits if `steps` of them pass the bound with room to spare, and none is too coarse.
    """
    goes_far = usual * steps >= min(1.25, steps) * eps * (1 - 1e-9)
    if goes_far and (usual <= eps / 2 or steps <= 2):
        return usual
    return min(max(eps / 4, 2.5 * eps / steps), eps)


def on_cosine(first: float, last: float, taken: Tensor, total: Tensor | int) -> Tensor:
    """Goes from `first` to `last` as the steps `taken` go from 0 to `total`."""
    return last + (first - last) * ((1 + torch.cos(math.pi * taken / total)) / 2)
