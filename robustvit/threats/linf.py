"""L∞: every pixel may change by up to the budget."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from robustvit.threats.base import THREATS, Norm

if TYPE_CHECKING:
    from torch import Tensor


@THREATS.register
class Linf(Norm):
    name, title, order = "linf", "L∞", math.inf
    scale, max_distance = 255, 1.0

    def length(self, change: Tensor) -> Tensor:
        return change.abs().flatten(1).amax(1)  # faster than `norm`

    def steepest_ascent(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, x: Tensor, clean: Tensor, eps: float | Tensor) -> Tensor:
        return x.clamp(clean - eps, clean + eps).clamp_(0, 1)

    def tolerance(self, eps: float, values: int) -> float:
        return 2e-7

    def random_point(
        self, clean: Tensor, eps: float, noise: Tensor, draw: Callable[[], Tensor]
    ) -> Tensor:
        return (clean + eps * noise).clamp(0, 1)
