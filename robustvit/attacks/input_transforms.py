"""The base of the attacks that run MI on randomly transformed copies, which transfer far better."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from robustvit.attacks.base import State
from robustvit.attacks.mi import MI
from robustvit.config.fields import Count
from robustvit.utils.tensors import per_image


@dataclass(frozen=True, kw_only=True)
class TransformedMI(MI):
    """Each copy takes one step of the state machine, so memory does not grow with their number."""

    starts_clean = shares_prefix = False
    only_transfers = True

    copies: Count = 1

    @property
    def total_steps(self) -> int:
        return self.steps * self.copies

    def init(self, state: State, clean_logits: Tensor) -> State:
        return MI.init(self, state, clean_logits) | {"total": torch.zeros_like(state["clean"])}

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        total = state["total"] + gradient
        is_last_copy = per_image((state["step"] + 1) % self.copies == 0)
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
