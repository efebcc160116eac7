"""What a threat model provides. Every method treats each image of a batch alone."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from robustvit.utils.registry import Registry
from robustvit.utils.tensors import per_image

if TYPE_CHECKING:
    from torch import Tensor

THREATS: Registry[type[ThreatModel]] = Registry("robustvit.threats")
DEFAULT_NORM = "linf"
TINY = 1e-30


@dataclass(frozen=True)
class ThreatModel(ABC):
    """Register a subclass with `@THREATS.register`, and suites can give its `name` as `norm`."""

    name: ClassVar[str]
    # As tables show it.
    title: ClassVar[str]
    # Distances are measured in the Lp norm with this p.
    order: ClassVar[float]
    # Tables show a distance in this many parts of the pixel range, as in 8/255.
    scale: ClassVar[int] = 1
    # No two images of any size are further apart.
    max_distance: ClassVar[float] = math.inf

    def length(self, change: Tensor) -> Tensor:
        """The size of each image's perturbation."""
        return change.flatten(1).norm(self.order, dim=1)

    @abstractmethod
    def contains(self, x: Tensor, clean: Tensor, eps: float | None) -> Tensor:
        """Whether an attacker with the budget `eps`, or with none, may turn `clean` into `x`."""


class Norm(ThreatModel):
    """A ball in an Lp norm. Every attack that inherits `AnyNorm` can work in it."""

    # Its steepest ascent moves one pixel, so only attacks that are made for it work in it.
    is_sparse: ClassVar[bool] = False

    @abstractmethod
    def steepest_ascent(self, gradient: Tensor) -> Tensor:
        """The step of length 1 that raises the loss most."""

    def project(self, x: Tensor, clean: Tensor, eps: float | Tensor) -> Tensor:
        """`x` moved into the ball of radius `eps` around `clean`, and into the pixel range.

        `eps` is one number, or an N×1×1×1 tensor with a radius for each image. By default the
        perturbation is scaled down, which finds the nearest point only in L2.
        """
        shrink = (eps / per_image(self.length(x - clean)).clamp(min=TINY)).clamp(max=1)
        return (clean + shrink * (x - clean)).clamp(0, 1)

    def contains(self, x: Tensor, clean: Tensor, eps: float | None) -> Tensor:
        if eps is None:
            return x.new_ones(len(x)).bool()
        return self.length(x - clean) <= eps + self.tolerance(eps, x.shape[1:].numel())

    def tolerance(self, eps: float, values: int) -> float:
        """How far fp32's rounding can carry an image of that many values past the budget."""
        return 1e-4 * eps + 6e-8 * self.diameter(values)

    def diameter(self, values: int) -> float:
        """The distance from a black image of that many values to a white one."""
        return values ** (1 / self.order)

    def random_direction(self, noise: Tensor) -> Tensor:
        """A direction of length 1, from `noise` that is uniform in [-1, 1)."""
        return self.normalized(noise)

    def random_point(
        self, clean: Tensor, eps: float, noise: Tensor, draw: Callable[[], Tensor]
    ) -> Tensor:
        """A random start, from such `noise`. `draw` gives one number in [0, 1) for each image."""
        radius = eps * per_image(draw())
        return self.project(clean + radius * self.random_direction(noise), clean, eps)

    def ascent_within_range(self, gradient: Tensor, x: Tensor) -> Tensor:
        """Like `steepest_ascent`, but it leaves out the pixels of `x` that are at their limit."""
        return self.steepest_ascent(gradient * (x < 1).where(gradient > 0, x > 0))

    def normalized(self, change: Tensor) -> Tensor:
        """`change` scaled to length 1."""
        # Scaled twice, so that the squares of a tiny gradient do not underflow.
        change = change / per_image(change.abs().flatten(1).amax(1).clamp(min=TINY))
        return change / per_image(self.length(change).clamp(min=TINY))


def norm_names(sparse: bool = True) -> list[str]:
    """The threat models in which a budget can be given, with the default first."""
    names = (name for name, kind in THREATS.items() if issubclass(kind, Norm))
    names = (name for name in names if sparse or not THREATS[name].is_sparse)  # type: ignore[attr-defined]
    return sorted(names, key=lambda name: name != DEFAULT_NORM)
