"""The momentum iterative method (Dong et al., 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustvit.attacks.base import State
from robustvit.attacks.bim import BIM


@dataclass(frozen=True, kw_only=True)
class MI(BIM):
    name, title = "mi", "MI"
    starts_clean = nests = True

    momentum: float = 1.0

    def init(self, state: State, clean_logits: Tensor) -> State:
        return {"x": state["clean"], "velocity": torch.zeros_like(state["clean"])}

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        size = gradient.abs().mean((1, 2, 3), keepdim=True)
        velocity = self.momentum * state["velocity"] + gradient / torch.where(size > 0, size, 1)
        return BIM.step(self, state, loss, velocity) | {"velocity": velocity}
