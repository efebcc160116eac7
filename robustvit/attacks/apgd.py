"""Auto-PGD on cross-entropy (Croce and Hein, 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustvit.attacks.base import AnyNorm, State, Stepper
from robustvit.attacks.randomness import noise_like
from robustvit.images import per_image, select
from robustvit.settings import PixelDistance

NEW_STEP_WEIGHT = 0.75
LEAST_SHARE_OF_RISES = 0.75


@dataclass(frozen=True, kw_only=True)
class APGD(AnyNorm, Stepper):
    name, title = "apgd", "APGD-CE"

    eps: PixelDistance
    steps: int = 100

    @property
    def last_age(self) -> int:
        return self.steps

    def init(self, state: State, clean_logits: Tensor) -> State:
        clean, age = state["clean"], state["age"]
        noise = noise_like(clean, state["key"], age)
        x = (clean + self.eps * self.ball.random_direction(noise)).clamp(0, 1)
        lowest = clean.new_full(age.shape, -torch.inf)
        first_window = torch.full_like(age, max(int(0.22 * self.steps), 1))
        return {
            "x": x,
            "previous": x,
            "best": x,
            "best_gradient": torch.zeros_like(x),
            "best_loss": lowest,
            "checked_loss": lowest,
            "last_loss": -lowest,
            "step_size": torch.full_like(lowest, 2 * self.eps),
            "rises": torch.zeros_like(age),
            "window": first_window,
            "checkpoint": first_window,
            "halved": torch.ones_like(age, dtype=torch.bool),
        }

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        better = loss > state["best_loss"]
        best = select(better, state["x"], state["best"])
        best_gradient = select(better, gradient, state["best_gradient"])
        best_loss = torch.maximum(loss, state["best_loss"])
        rises = state["rises"] + (loss > state["last_loss"])

        # At a checkpoint, a row that oscillates or has stalled halves its step and goes back.
        due = state["age"] == state["checkpoint"]
        oscillates = rises <= LEAST_SHARE_OF_RISES * state["window"]
        stalled = ~state["halved"] & (best_loss <= state["checked_loss"])
        halve = due & (oscillates | stalled)
        step_size = torch.where(halve, state["step_size"] / 2, state["step_size"])
        x = select(halve, best, state["x"])
        gradient = select(halve, best_gradient, gradient)
        shrink, shortest = max(int(0.03 * self.steps), 1), max(int(0.06 * self.steps), 1)
        window = torch.where(due, (state["window"] - shrink).clamp(min=shortest), state["window"])

        ball = self.ball
        z = ball.project(x + per_image(step_size) * ball.ascent(gradient), state["clean"], self.eps)
        weight = per_image(torch.where(state["age"] == 0, 1.0, NEW_STEP_WEIGHT))
        blend = x + weight * (z - x) + (1 - weight) * (x - state["previous"])
        return {
            "x": ball.project(blend, state["clean"], self.eps),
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
