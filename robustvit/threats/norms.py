"""The norms in which a budget is given. Every method treats each image of a batch alone."""

import math
from abc import ABC, abstractmethod
from typing import Literal

import torch
from torch import Tensor

from robustvit.images import per_image

NormName = Literal["linf", "l2"]
TINY = 1e-30


class Norm(ABC):
    # As AutoAttack and torchattacks spell it.
    title: str

    @abstractmethod
    def length(self, change: Tensor) -> Tensor: ...

    @abstractmethod
    def ascent(self, gradient: Tensor) -> Tensor:
        """The step of length 1 that gains most."""

    @abstractmethod
    def project(self, x: Tensor, clean: Tensor, eps: float | Tensor) -> Tensor:
        """`x` moved into the ball of radius `eps` around `clean`, and then into the pixel range."""

    @abstractmethod
    def contains(self, x: Tensor, clean: Tensor, eps: float) -> Tensor:
        """Whether `x` is within `eps` of `clean`, but for rounding."""

    @abstractmethod
    def diameter(self, values: int) -> float:
        """The distance from a black image of that many values to a white one."""

    @abstractmethod
    def random_direction(self, noise: Tensor) -> Tensor:
        """Of length 1, from `noise` that is uniform in [-1, 1)."""

    @abstractmethod
    def random_point(self, clean: Tensor, eps: float, noise: Tensor, draw: Tensor) -> Tensor:
        """Where PGD starts, from such `noise` and one `draw` in [0, 1) for each image."""

    def ascent_within_range(self, gradient: Tensor, x: Tensor) -> Tensor:
        """Like `ascent`, but it spends no length on pixels of `x` that cannot move further."""
        return self.ascent(gradient * torch.where(gradient > 0, x < 1, x > 0))

    def unit(self, change: Tensor) -> Tensor:
        # Scaled first, so that the squares of a tiny gradient do not underflow.
        change = change / per_image(LINF.length(change).clamp(min=TINY))
        return change / per_image(self.length(change).clamp(min=TINY))


class Linf(Norm):
    title = "Linf"
    # Rounding in `clean + eps` can pass the bound by half a unit of fp32's last place.
    tolerance = 2e-7

    def length(self, change: Tensor) -> Tensor:
        return change.abs().flatten(1).amax(1)

    def ascent(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, x: Tensor, clean: Tensor, eps: float | Tensor) -> Tensor:
        return torch.clamp(x, clean - eps, clean + eps).clamp(0, 1)

    def contains(self, x: Tensor, clean: Tensor, eps: float) -> Tensor:
        return self.length(x - clean) <= eps + self.tolerance

    def diameter(self, values: int) -> float:
        return 1.0

    def random_direction(self, noise: Tensor) -> Tensor:
        return self.unit(noise)

    def random_point(self, clean: Tensor, eps: float, noise: Tensor, draw: Tensor) -> Tensor:
        return (clean + eps * noise).clamp(0, 1)


class L2(Norm):
    title = "L2"
    relative_tolerance = 1e-4

    def length(self, change: Tensor) -> Tensor:
        return change.flatten(1).norm(dim=1)

    def ascent(self, gradient: Tensor) -> Tensor:
        return self.unit(gradient)

    def project(self, x: Tensor, clean: Tensor, eps: float | Tensor) -> Tensor:
        shrink = (eps / per_image(self.length(x - clean)).clamp(min=TINY)).clamp(max=1)
        return (clean + shrink * (x - clean)).clamp(0, 1)

    def contains(self, x: Tensor, clean: Tensor, eps: float) -> Tensor:
        # Every pixel may also be off by half a unit of fp32's last place.
        slack = self.relative_tolerance * eps + 6e-8 * self.diameter(x.shape[1:].numel())
        return self.length(x - clean) <= eps + slack

    def diameter(self, values: int) -> float:
        return math.sqrt(values)

    def random_direction(self, noise: Tensor) -> Tensor:
        return self.unit((noise + 2**-24).erfinv())

    def random_point(self, clean: Tensor, eps: float, noise: Tensor, draw: Tensor) -> Tensor:
        radius = eps * per_image(draw)
        return self.project(clean + radius * self.random_direction(noise), clean, eps)


LINF = Linf()
NORMS: dict[str, Norm] = {"linf": LINF, "l2": L2()}
