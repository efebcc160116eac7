"""The diverse inputs method."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustvit.attacks.base import ATTACKS, State
from robustvit.attacks.input_transforms import TransformedMI
from robustvit.attacks.randomness import uniform
from robustvit.config.fields import NonNegative


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class DIM(TransformedMI):
    """MI on copies of the image that are shrunk and shifted at random.

    Xie et al., 2019: https://arxiv.org/abs/1803.06978

    Args:
        eps: The budget, on the [0,1] pixel scale.
        norm: The norm in which the budget is measured.
        steps: The number of steps.
        step_size: The length of a step. By default it follows the budget.
        momentum: The weight of the earlier gradients.
        copies: The number of copies whose gradients one step sums.
        chance: The probability that a copy is transformed.
        most_shrinking: The largest factor by which a copy is shrunk.
    """

    name, title = "dim", "DIM"

    chance: NonNegative = 0.5
    most_shrinking: NonNegative = 1.1

    def sources(self, down: Tensor, across: Tensor, state: State) -> tuple[Tensor, Tensor]:
        applies, size, top, left = uniform(state["key"], state["step"], 4).T[:, :, None]
        scale = torch.where(applies < self.chance, 1 - size * (1 - 1 / self.most_shrinking), 1)
        down, across = (
            (at - start * (1 - scale)) / scale for at, start in ((down, top), (across, left))
        )
        return down[:, :, None], across[:, None, :]
