"""Carlini and Wagner's L2 attack."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustvit.attacks.base import ATTACKS, State, Stepper
from robustvit.attacks.losses import margin
from robustvit.config.fields import Count, NonNegative
from robustvit.utils.tensors import per_image

BETA1, BETA2, ADAM_EPS = 0.9, 0.999, 1e-8
# Keeps atanh finite, so that pixels of exactly 0 or 1 can move.
INSIDE = 1 - 1e-6


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class CW(Stepper):
    """Adam in tanh space, at one fixed `c` and with no budget.

    Carlini and Wagner, 2017: https://arxiv.org/abs/1608.04644

    Args:
        steps: The number of steps.
        c: The weight of the margin against the squared distance.
        kappa: The margin by which an image must be wrong before the attack stops.
        learning_rate: Adam's learning rate.
    """

    name, title = "cw", "CW"
    norm = "l2"
    method_note = "CW's L2 is the median distance of each image's first success, not its smallest."

    steps: Count = 10
    c: NonNegative = 1.0
    kappa: NonNegative = 0.0
    learning_rate: NonNegative = 0.01

    @property
    def outlasts_success(self) -> bool:  # type: ignore[override]
        """With `kappa`, an image goes on until it is wrong by that margin."""
        return self.kappa > 0

    @property
    def shares_prefix(self) -> bool:  # type: ignore[override]
        return not self.outlasts_success

    @property
    def version(self) -> int:  # type: ignore[override]
        return 2 if self.outlasts_success else 1

    @property
    def total_steps(self) -> int:
        return self.steps - 1  # each step scores its point before it moves

    def init(self, state: State, clean_logits: Tensor) -> State:
        w = torch.atanh((2 * state["clean"] - 1).clamp(-INSIDE, INSIDE))
        zeros = torch.zeros_like(w)
        return {"x": (w.tanh() + 1) / 2, "w": w, "mean": zeros, "square": zeros}

    def loss(self, logits: Tensor, state: State) -> Tensor:
        return margin(logits, state["label"]).clamp(max=self.kappa)

    def is_satisfied(self, logits: Tensor, state: State) -> Tensor:
        return margin(logits, state["label"]) >= self.kappa

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        # The cost is |x - clean|² - c·loss, and x = (tanh w + 1) / 2.
        by_x = 2 * (state["x"] - state["clean"]) - self.c * gradient
        by_w = by_x * (1 - state["w"].tanh() ** 2) / 2
        mean = BETA1 * state["mean"] + (1 - BETA1) * by_w
        square = BETA2 * state["square"] + (1 - BETA2) * by_w**2
        t = per_image(state["step"] + 1)
        direction = mean / (1 - BETA1**t) / ((square / (1 - BETA2**t)).sqrt() + ADAM_EPS)
        w = state["w"] - self.learning_rate * direction
        return {"x": (w.tanh() + 1) / 2, "w": w, "mean": mean, "square": square}
