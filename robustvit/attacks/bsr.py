"""Block shuffle and rotation."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from robustvit.attacks.base import ATTACKS, State
from robustvit.attacks.input_transforms import TransformedMI
from robustvit.attacks.randomness import uniform
from robustvit.config.fields import Count, NonNegative


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class BSR(TransformedMI):
    """MI on copies of the image whose blocks are shuffled and rotated at random.

    Wang et al., 2024: https://arxiv.org/abs/2308.10299

    Args:
        eps: The budget, on the [0,1] pixel scale.
        norm: The norm in which the budget is measured.
        steps: The number of steps.
        step_size: The length of a step. By default it follows the budget.
        momentum: The weight of the earlier gradients.
        copies: The number of copies whose gradients one step sums.
        blocks: The number of blocks along each side.
        most_degrees: The largest angle by which a block is rotated.
    """

    name, title = "bsr", "BSR"

    copies: Count = 20
    blocks: Count = 3
    most_degrees: NonNegative = 24.0

    def sources(self, down: Tensor, across: Tensor, state: State) -> tuple[Tensor, Tensor]:
        n = self.blocks
        draws = uniform(state["key"], state["step"], 4 * n + n * n)
        row, y, top, height = (
            v[:, :, None] for v in _shuffled(down, *draws[:, : 2 * n].chunk(2, 1))
        )
        column, x, left, width = (
            v[:, None, :] for v in _shuffled(across, *draws[:, 2 * n : 4 * n].chunk(2, 1))
        )
        block = row * n + column
        turn = draws[:, 4 * n :].gather(1, block.flatten(1)).view(block.shape)
        angle = math.radians(self.most_degrees) * (2 * turn - 1)
        y, x = y * angle.cos() - x * angle.sin(), y * angle.sin() + x * angle.cos()
        # What a block's rotation brings in from outside it is black.
        inside = (y.abs() <= height / 2) & (x.abs() <= width / 2)
        return torch.where(inside, top + height / 2 + y, -1), left + width / 2 + x


def _shuffled(at: Tensor, sizes: Tensor, order: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Cut a side into strips and reorder them.

    For each position: its strip, its offset from that strip's middle, and the strip's first place
    and length.
    """
    sizes = (sizes + 0.01) / (sizes + 0.01).sum(1, keepdim=True)
    order = order.argsort(1)
    starts, sizes = (sizes.cumsum(1) - sizes).gather(1, order), sizes.gather(1, order)
    ends = sizes.cumsum(1)
    strip = (at[:, :, None] >= ends[:, None, :-1]).sum(2)
    size = sizes.gather(1, strip)
    return strip, at - ends.gather(1, strip) + size / 2, starts.gather(1, strip), size
