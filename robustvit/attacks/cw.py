"""Carlini and Wagner's L2 attack (2017) at one fixed c: Adam in tanh space."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustvit.attacks.base import State, Stepper
from robustvit.attacks.losses import margin
from robustvit.images import per_image

BETA1, BETA2, ADAM_EPS = 0.9, 0.999, 1e-8
# Keeps atanh finite, so that pixels of exactly 0 or 1 can move.
INSIDE = 1 - 1e-6


@dataclass(frozen=True, kw_only=True)
class CW(Stepper):
    name, title = "cw", "CW"
    norm = "l2"

    steps: int = 10
    c: float = 1.0
    kappa: float = 0.0
    learning_rate: float = 0.01

    @property
    def outlasts_success(self) -> bool:  # type: ignore[override]
        """With `kappa`, an image goes on until it is wrong by that margin."""
        return self.kappa > 0

    @property
    def nests(self) -> bool:  # type: ignore[override]
        return not self.outlasts_success

    @property
    def version(self) -> int:  # type: ignore[override]
        return 2 if self.outlasts_success else 1

    @property
    def last_age(self) -> int:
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
        t = per_image(state["age"] + 1)
        direction = mean / (1 - BETA1**t) / ((square / (1 - BETA2**t)).sqrt() + ADAM_EPS)
        w = state["w"] - self.learning_rate * direction
        return {"x": (w.tanh() + 1) / 2, "w": w, "mean": mean, "square": square}
