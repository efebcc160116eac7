"""The short attacks out of which `fast` is built."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustvit.attacks.base import AnyNorm, State, Stepper
from robustvit.attacks.losses import log_odds, logit_of, margin
from robustvit.attacks.randomness import random_start
from robustvit.attacks.square import Square
from robustvit.attacks.step_size import on_cosine
from robustvit.utils.tensors import per_image

ALL_CLASSES = -1
# In L2, the length of a window's change, as a share of the budget.
WINDOW_LENGTH = 0.3


@dataclass(frozen=True, kw_only=True)
class Ascent(AnyNorm, Stepper):
    """Steps up the lead of the state's `target`, or of the nearest class if it has none.

    It starts at the state's `start`, or else at a random point or the clean image. The step falls
    on a cosine from `first_step` to `last_step`, which are shares of the budget.
    """

    returns_best = takes_sparse_norms = True
    stream = "ascent"

    eps: float
    steps: int
    first_step: float
    last_step: float
    random_start: bool = False

    def init(self, state: State, clean_logits: Tensor) -> State:
        if "start" in state or not self.random_start:
            return {"x": state.pop("start", state["clean"])}
        return {"x": random_start(state, self.threat, self.eps)}

    def loss(self, logits: Tensor, state: State) -> Tensor:
        label = state["label"]
        if "target" not in state:
            return margin(logits, label)
        lead = logit_of(logits, state["target"].clamp(min=0)) - logit_of(logits, label)
        # The margin says how near a mistake is, and the log-odds lead toward any of them.
        odds = log_odds(logits, label)
        together = margin(logits.detach(), label) + (odds - odds.detach())
        return torch.where(state["target"] == ALL_CLASSES, together, lead)

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        x = state["x"]
        size = self.eps * on_cosine(self.first_step, self.last_step, state["step"], state["steps"])
        if self.norm == "linf":  # no pixel takes budget from another
            moved = x.addcmul(per_image(size), gradient.sign())
        else:
            moved = x.addcmul(per_image(size), self.threat.ascent_within_range(gradient, x))
            moved = moved.clamp(0, 1)
        return {"x": self.threat.project(moved, state["clean"], self.eps)}


@dataclass(frozen=True, kw_only=True)
class GatedSquare(AnyNorm, Square):
    """Square that gives an image up unless it keeps up with the gradients.

    The state has each image's clean `deficit` and the `progress` that the gradients made on it.
    Each of the `gates` is a number of queries, and then the progress that Square must have passed:
    by itself, and as a share of the gradients'.
    """

    stream, takes_sparse_norms = "gated square", True

    gates: tuple[tuple[int, float, float], ...]
    rescale_schedule: bool = False

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        changes, step = Square.step(self, state, loss, gradient), state["step"]
        reached = 1 + changes["best_loss"] / state["deficit"]
        gives_up = torch.zeros_like(state["finished"])
        for queries, minimum, share in self.gates:
            lags = reached <= (share * state["progress"]).clamp(min=minimum)
            gives_up = gives_up | ((step + 2 == queries) & lags)
        return changes | {"steps": torch.where(gives_up, step + 1, state["steps"])}

    def painted(self, best: Tensor, clean: Tensor, window: Tensor, signs: Tensor) -> Tensor:
        if self.norm == "linf":
            return Square.painted(self, best, clean, window, signs)
        moved = best + WINDOW_LENGTH * self.eps * self.threat.normalized((window * signs).float())
        return self.threat.project(moved.clamp(0, 1), clean, self.eps)
