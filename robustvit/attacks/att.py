"""Adaptive token tuning, a transfer attack for vision transformers."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from robustvit.attacks.base import ATTACKS, State
from robustvit.attacks.mi import MI
from robustvit.attacks.randomness import uniform

GRID = 14
# The share of the patches that show their perturbation, before the first step and at the last.
FIRST_SHOWN, LAST_SHOWN = 0.99, 0.6


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class ATT(MI):
    """MI with a ViT's gradient damped in each block, and some patches shown clean at each step.

    It keeps the paper's starting factors throughout, and draws all patches with equal chance.

    Ming et al., 2024: https://openreview.net/forum?id=sNz7tptCH6

    Args:
        eps: The budget, on the [0,1] pixel scale.
        norm: The norm in which the budget is measured.
        steps: The number of steps.
        step_size: The length of a step. By default it follows the budget.
        momentum: The weight of the earlier gradients.
    """

    name, title = "att", "ATT"
    only_transfers = damps_tokens = True

    def view(self, x: Tensor, state: State) -> Tensor:
        share = FIRST_SHOWN + (LAST_SHOWN - FIRST_SHOWN) * (state["step"] + 1) / self.steps
        is_shown = uniform(state["key"], state["step"], GRID**2) < share[:, None]
        mask = F.interpolate(is_shown.view(-1, 1, GRID, GRID).to(x.dtype), x.shape[2:])
        return torch.lerp(state["clean"], x, mask)
