"""MI on randomly transformed copies of the image, which transfers far better.

DIM (Xie et al., 2019) shrinks and shifts it. BSR (Wang et al., 2024) shuffles and rotates its
blocks.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from robustvit.attacks.base import State
from robustvit.attacks.mi import MI
from robustvit.attacks.randomness import uniform
from robustvit.images import per_image


@dataclass(frozen=True, kw_only=True)
class OnCopies(MI):
    """Each copy is one turn of the state machine, so memory does not grow with their number."""

    starts_clean = nests = False
    only_transfers = True

    copies: int = 1

    @property
    def last_age(self) -> int:
        return self.steps * self.copies

    def init(self, state: State, clean_logits: Tensor) -> State:
        return MI.init(self, state, clean_logits) | {"total": torch.zeros_like(state["clean"])}

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        total = state["total"] + gradient
        is_last_copy = per_image((state["age"] + 1) % self.copies == 0)
        moved = MI.step(self, state, loss, total)
        changes = {
            key: torch.where(is_last_copy, value, state[key]) for key, value in moved.items()
        }
        return changes | {"total": torch.where(is_last_copy, 0, total)}

    @abstractmethod
    def sources(self, down: Tensor, across: Tensor, state: State) -> tuple[Tensor, Tensor]:
        """Where each pixel of the copy comes from, with the image as the unit square."""

    def view(self, x: Tensor, state: State) -> Tensor:
        down, across = (
            ((torch.arange(side, device=x.device) + 0.5) / side).expand(len(x), -1)
            for side in x.shape[2:]
        )
        down, across = torch.broadcast_tensors(*self.sources(down, across, state))
        return F.grid_sample(x, 2 * torch.stack([across, down], 3) - 1, align_corners=False)


@dataclass(frozen=True, kw_only=True)
class DIM(OnCopies):
    name, title = "dim", "DIM"

    chance: float = 0.5
    most_shrinking: float = 1.1

    def sources(self, down: Tensor, across: Tensor, state: State) -> tuple[Tensor, Tensor]:
        applies, size, top, left = uniform(state["key"], state["age"], 4).T[:, :, None]
        scale = torch.where(applies < self.chance, 1 - size * (1 - 1 / self.most_shrinking), 1)
        down, across = (
            (at - start * (1 - scale)) / scale for at, start in ((down, top), (across, left))
        )
        return down[:, :, None], across[:, None, :]


@dataclass(frozen=True, kw_only=True)
class BSR(OnCopies):
    name, title = "bsr", "BSR"

    copies: int = 20
    blocks: int = 3
    most_degrees: float = 24.0

    def sources(self, down: Tensor, across: Tensor, state: State) -> tuple[Tensor, Tensor]:
        n = self.blocks
        draws = uniform(state["key"], state["age"], 4 * n + n * n)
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
