"""Auto-PGD in L1, which `apgd` runs in that norm.

Croce and Hein, 2021: https://arxiv.org/abs/2103.01208
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustvit.attacks.base import State, Stepper
from robustvit.attacks.randomness import random_start
from robustvit.attacks.selection import select
from robustvit.threats.l1 import L1, top_signs
from robustvit.utils.tensors import per_image

FIRST_SHARE_MOVED, SHRINKING, MIN_STEP = 0.2, 1.5, 0.1
# The step is adapted whenever this share of the run has passed.
WINDOW = 0.04
# With `widened`: until these shares of the run, the budget is three times and twice the real one.
THRICE_UNTIL, TWICE_UNTIL = 0.3, 0.6


@dataclass(frozen=True, kw_only=True)
class SparseAPGD(Stepper):
    """A step moves the pixels with the largest gradients, fewer as the best point gets sparser."""

    name, title, norm = "apgd-l1", "APGD-CE", "l1"
    threat = L1()
    queries_outside_budget = True

    eps: float
    steps: int
    widened: bool

    def _budget_at(self, step: Tensor) -> Tensor:
        ends = (THRICE_UNTIL, TWICE_UNTIL) if self.widened else ()
        return self.eps * sum(((step < end * self.steps).float() for end in ends), 1.0 + 0 * step)

    def init(self, state: State, clean_logits: Tensor) -> State:
        clean, step = state["clean"], state["step"]
        x = random_start(state, self.threat, self.eps) if self.widened else clean
        return {
            "x": x,
            "best": x,
            "best_gradient": torch.zeros_like(x),
            "best_loss": clean.new_full(step.shape, -torch.inf),
            "step_size": clean.new_ones(step.shape),  # as a share of the budget
            "moved": clean.new_full(step.shape, FIRST_SHARE_MOVED * clean.shape[1:].numel()),
        }

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        clean, step = state["clean"], state["step"]
        better = loss > state["best_loss"]
        best = select(better, state["x"], state["best"])
        best_gradient = select(better, gradient, state["best_gradient"])
        budget = self._budget_at(step + 1)
        narrows = budget < self._budget_at(step)

        # While the best point still gets sparser, the search goes back to it with a long step.
        due = (step + 1) % max(round(WINDOW * self.steps), 2) == 0
        support = (best != clean).flatten(1).sum(1) / SHRINKING
        moved = torch.where(due, support.clamp(min=1), state["moved"])
        restarts = narrows | (moved < 0.95 * state["moved"])
        shorter = (state["step_size"] / SHRINKING).clamp(min=MIN_STEP)
        step_size = torch.where(restarts, 1, torch.where(due, shorter, state["step_size"]))
        x, gradient = select(restarts, best, state["x"]), select(restarts, best_gradient, gradient)

        movable = gradient * (x < 1).where(gradient > 0, x > 0)
        direction = self.threat.normalized(top_signs(movable, moved[:, None]))
        return {
            "x": self.threat.project(
                x + per_image(step_size * budget) * direction, clean, per_image(budget)
            ),
            "best": best,
            "best_gradient": best_gradient,
            # A point of a larger budget must not stay the best.
            "best_loss": torch.where(narrows, -torch.inf, loss.maximum(state["best_loss"])),
            "step_size": step_size,
            "moved": moved,
        }
