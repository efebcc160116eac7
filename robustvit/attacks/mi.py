"""The momentum iterative method."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustvit.attacks.base import ATTACKS, State
from robustvit.attacks.bim import BIM
from robustvit.config.fields import NonNegative


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class MI(BIM):
    """BIM with momentum. Each gradient is first divided by its mean absolute value.

    Dong et al., 2018: https://arxiv.org/abs/1710.06081

    Args:
        eps: The budget, on the [0,1] pixel scale.
        norm: The norm in which the budget is measured.
        steps: The number of steps.
        step_size: The length of a step. By default it follows the budget.
        momentum: The weight of the earlier gradients.
    """

    name, title = "mi", "MI"
    starts_clean = shares_prefix = ignores_loss = True

    momentum: NonNegative = 1.0

    def init(self, state: State, clean_logits: Tensor) -> State:
        return {"x": state["clean"], "velocity": torch.zeros_like(state["clean"])}

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        size = gradient.abs().mean((1, 2, 3), keepdim=True)
        velocity = self.momentum * state["velocity"] + gradient / torch.where(size > 0, size, 1)
        return BIM.step(self, state, loss, velocity) | {"velocity": velocity}
