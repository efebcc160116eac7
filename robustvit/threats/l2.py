"""L2: the Euclidean length of the perturbation is at most the budget."""

from __future__ import annotations

from typing import TYPE_CHECKING

from robustvit.threats.base import THREATS, Norm

if TYPE_CHECKING:
    from torch import Tensor


@THREATS.register
class L2(Norm):
    name, title, order = "l2", "L2", 2

    def steepest_ascent(self, gradient: Tensor) -> Tensor:
        return self.normalized(gradient)

    def random_direction(self, noise: Tensor) -> Tensor:
        return self.normalized((noise + 2**-24).erfinv())  # Gaussian, so no direction is favoured
