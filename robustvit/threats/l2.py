"""L2: the Euclidean length of the perturbation is at most the budget."""

from __future__ import annotations

from typing import TYPE_CHECKING

from robustvit.threats.base import THREATS, TINY, Norm
from robustvit.utils.tensors import per_image

if TYPE_CHECKING:
    from torch import Tensor


@THREATS.register
class L2(Norm):
    name, title, order = "l2", "L2", 2

    def steepest_ascent(self, gradient: Tensor) -> Tensor:
        return self.normalized(gradient)

    def project(self, x: Tensor, clean: Tensor, eps: float | Tensor) -> Tensor:
        shrink = (eps / per_image(self.length(x - clean)).clamp(min=TINY)).clamp(max=1)
        return (clean + shrink * (x - clean)).clamp(0, 1)

    def random_direction(self, noise: Tensor) -> Tensor:
        return self.normalized((noise + 2**-24).erfinv())  # Gaussian, so no direction is favoured
