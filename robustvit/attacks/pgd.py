"""Projected gradient descent (Madry et al., 2018): BIM from a uniform random start."""

from dataclasses import dataclass

from torch import Tensor

from robustvit.attacks.base import State
from robustvit.attacks.bim import BIM
from robustvit.attacks.randomness import noise_like


@dataclass(frozen=True, kw_only=True)
class PGD(BIM):
    name, title = "pgd", "PGD"
    starts_clean, nests = False, True

    def init(self, state: State, clean_logits: Tensor) -> State:
        noise = noise_like(state["clean"], state["key"], state["age"])
        return {"x": (state["clean"] + self.eps * noise).clamp(0, 1)}
