"""Auto-PGD on the cross-entropy loss."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustvit.attacks.apgd_l1 import SparseAPGD
from robustvit.attacks.base import ATTACKS, AnyNorm, Attack, State, Stepper
from robustvit.attacks.randomness import noise_like
from robustvit.attacks.selection import select
from robustvit.config.fields import Count, PixelDistance
from robustvit.utils.tensors import per_image

NEW_STEP_WEIGHT = 0.75
MIN_SHARE_OF_RISES = 0.75


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class APGD(AnyNorm, Stepper):
    """PGD with momentum, which halves its step size when the loss stops rising.

    Croce and Hein, 2020: https://arxiv.org/abs/2003.01690
    In L1 it is their sparse version of 2021: https://arxiv.org/abs/2103.01208

    Args:
        eps: The budget, on the [0,1] pixel scale.
        norm: The norm in which the budget is measured.
        steps: The number of steps.
    """

    name, title = "apgd", "APGD-CE"
    takes_sparse_norms = True

    eps: PixelDistance
    steps: Count = 100

    def stages(self, classes: int) -> list[Attack]:
        if not self.threat.is_sparse:
            return [self]
        # The main run keeps to the budget only at its end, so a short one takes the easy images.
        short = SparseAPGD(eps=self.eps, steps=max(self.steps // 5, 1), widened=False)
        return [short, SparseAPGD(eps=self.eps, steps=self.steps, widened=True)]

    def init(self, state: State, clean_logits: Tensor) -> State:
        clean, step = state["clean"], state["step"]
        noise = noise_like(clean, state["key"], step)
        x = (clean + self.eps * self.threat.random_direction(noise)).clamp(0, 1)
        lowest = clean.new_full(step.shape, -torch.inf)
        first_window = torch.full_like(step, max(int(0.22 * self.steps), 1))
        return {
            "x": x,
            "previous": x,
            "best": x,
            "best_gradient": torch.zeros_like(x),
            "best_loss": lowest,
            "checked_loss": lowest,
            "last_loss": -lowest,
            "step_size": torch.full_like(lowest, 2 * self.eps),
            "rises": torch.zeros_like(step),
            "window": first_window,
            "checkpoint": first_window,
            "halved": torch.ones_like(step, dtype=torch.bool),
        }

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        better = loss > state["best_loss"]
        best = select(better, state["x"], state["best"])
        best_gradient = select(better, gradient, state["best_gradient"])
        best_loss = torch.maximum(loss, state["best_loss"])
        rises = state["rises"] + (loss > state["last_loss"])

        # At a checkpoint, a row that oscillates or has stalled halves its step and goes back.
        due = state["step"] == state["checkpoint"]
        oscillates = rises <= MIN_SHARE_OF_RISES * state["window"]
        stalled = ~state["halved"] & (best_loss <= state["checked_loss"])
        halve = due & (oscillates | stalled)
        step_size = torch.where(halve, state["step_size"] / 2, state["step_size"])
        x = select(halve, best, state["x"])
        gradient = select(halve, best_gradient, gradient)
        shrink, shortest = max(int(0.03 * self.steps), 1), max(int(0.06 * self.steps), 1)
        window = torch.where(due, (state["window"] - shrink).clamp(min=shortest), state["window"])

        threat = self.threat
        z = threat.project(
            x + per_image(step_size) * threat.steepest_ascent(gradient), state["clean"], self.eps
        )
        weight = per_image(torch.where(state["step"] == 0, 1.0, NEW_STEP_WEIGHT))
        blend = x + weight * (z - x) + (1 - weight) * (x - state["previous"])
        return {
            "x": threat.project(blend, state["clean"], self.eps),
            "previous": x,
            "best": best,
            "best_gradient": best_gradient,
            "best_loss": best_loss,
            "checked_loss": torch.where(due, best_loss, state["checked_loss"]),
            "last_loss": loss,
            "step_size": step_size,
            "rises": torch.where(due, 0, rises),
            "window": window,
            "checkpoint": state["checkpoint"] + due * window,
            "halved": torch.where(due, halve, state["halved"]),
        }
