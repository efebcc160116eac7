"""The L∞ Square attack."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from robustvit.attacks.base import ATTACKS, Attack, State, Stepper
from robustvit.attacks.losses import log_odds, margin
from robustvit.attacks.randomness import uniform
from robustvit.attacks.rays import RayS
from robustvit.attacks.selection import select
from robustvit.config.fields import AnyCase, Count, NonNegative, PixelDistance
from robustvit.threats.base import Norm

# The window's area halves after each of these steps of a 10,000-query run.
HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class Square(Stepper):
    """Random search over square windows. It needs only the model's scores.

    Andriushchenko et al., 2020: https://arxiv.org/abs/1912.00049

    Args:
        eps: The L∞ budget, on the [0,1] pixel scale.
        queries: The number of times that it may run the model on an image.
        score: The loss that it raises.
        first_area: The first window's share of the image.
        rescale_schedule: Whether the windows shrink in proportion to `queries`, or else as in a
            run of 10,000.
    """

    name, title = "square", "Square"
    uses_gradient = False
    ends_at_success = True
    best_loss_key = "best_loss"
    threat: ClassVar[Norm]

    eps: PixelDistance
    queries: Count = 5000
    score: AnyCase[Literal["margin", "cross-entropy"]] = "margin"
    first_area: NonNegative = 0.8
    rescale_schedule: bool = True

    @property
    def total_steps(self) -> int:
        return self.queries - 1  # the first point, vertical stripes, takes one query too

    def for_label_only(self) -> Attack:
        return RayS(eps=self.eps, queries=self.queries)

    def init(self, state: State, clean_logits: Tensor) -> State:
        clean = state["clean"]
        rows, channels, _, width = clean.shape
        draws = uniform(state["key"], state["step"], channels * width)
        stripes = torch.where(draws < 0.5, -self.eps, self.eps).view(rows, channels, 1, width)
        x = (clean + stripes / self.threat.diameter(clean.shape[1:].numel())).clamp(0, 1)
        return {"x": x, "best": x, "best_loss": clean.new_full((rows,), -torch.inf)}

    def loss(self, logits: Tensor, state: State) -> Tensor:
        return (margin if self.score == "margin" else log_odds)(logits, state["label"])

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        better = loss > state["best_loss"]
        best = select(better, state["x"], state["best"])
        best_loss = torch.maximum(loss, state["best_loss"])

        clean = state["clean"]
        draws = uniform(state["key"], state["step"] + 1, 4)
        window = self._window(clean, state["step"], draws[:, 0], draws[:, 1])
        patterns = 2 ** clean.shape[1]  # one sign a channel, as the bits of a number
        pattern = (draws[:, 2] * patterns).long()
        x = self._paint(best, clean, window, pattern)
        # A proposal that changes nothing would waste a query: take one of the other patterns.
        other = pattern ^ (1 + (draws[:, 3] * (patterns - 1)).long())
        unchanged = (x == best).flatten(1).all(1)
        x = self._paint(best, clean, window, torch.where(unchanged, other, pattern))
        return {"x": x, "best": best, "best_loss": best_loss}

    def side(self, step: Tensor, height: int, width: int) -> Tensor:
        index = step * 10_000 // self.queries if self.rescale_schedule else step
        halvings = torch.stack([index > step for step in HALVINGS]).sum(0)
        area = self.first_area * height * width * 0.5**halvings
        return area.sqrt().round().long().clamp(1, min(height, width))

    def _window(self, clean: Tensor, step: Tensor, down: Tensor, across: Tensor) -> Tensor:
        height, width = clean.shape[2:]
        side = self.side(step, height, width)[:, None]

        def span(length: int, draw: Tensor) -> Tensor:
            start = (draw[:, None] * (length - side + 1)).long()
            offset = torch.arange(length, device=clean.device) - start
            return (offset >= 0) & (offset < side)

        return span(height, down)[:, None, :, None] & span(width, across)[:, None, None, :]

    def _paint(self, best: Tensor, clean: Tensor, window: Tensor, pattern: Tensor) -> Tensor:
        bits = (pattern[:, None] >> torch.arange(clean.shape[1], device=clean.device)) & 1
        return self.painted(best, clean, window, (2 * bits - 1)[:, :, None, None])

    def painted(self, best: Tensor, clean: Tensor, window: Tensor, signs: Tensor) -> Tensor:
        """`best` with the pixels of `window` pushed the way of `signs`."""
        return torch.where(window, (clean + self.eps * signs).clamp(0, 1), best)
