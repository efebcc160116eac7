"""Projected gradient descent (Madry et al., 2018): BIM from a random start."""

from dataclasses import dataclass

from torch import Tensor

from robustvit.attacks.base import State
from robustvit.attacks.bim import BIM
from robustvit.attacks.randomness import random_start


@dataclass(frozen=True, kw_only=True)
class PGD(BIM):
    name, title = "pgd", "PGD"
    starts_clean, nests = False, True

    def init(self, state: State, clean_logits: Tensor) -> State:
        return {"x": random_start(state, self.ball, self.eps)}
