"""Projected gradient descent."""

import math
from dataclasses import dataclass

from torch import Tensor

from robustvit.attacks.base import ATTACKS, State
from robustvit.attacks.bim import BIM
from robustvit.attacks.randomness import random_start


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class PGD(BIM):
    """Steps of steepest ascent from a random point within the budget.

    Madry et al., 2018: https://arxiv.org/abs/1706.06083

    Args:
        eps: The budget, on the [0,1] pixel scale.
        norm: The norm in which the budget is measured.
        steps: The number of steps.
        step_size: The length of a step. By default it follows the budget.
    """

    name, title = "pgd", "PGD"
    starts_clean, shares_prefix = False, True

    @property
    def has_published_steps(self) -> bool:
        """Jigsaw-ViT's PGD-5 and PGD-7 at 16/255, with our step or that of its authors' script."""
        is_theirs = any(math.isclose(self.step_size, size) for size in (2 / 255, 2 / 225))
        return (
            is_theirs and (self.full_name, self.eps) == ("pgd", 16 / 255) and self.steps in (5, 7)
        )

    def init(self, state: State, clean_logits: Tensor) -> State:
        return {"x": random_start(state, self.threat, self.eps)}
