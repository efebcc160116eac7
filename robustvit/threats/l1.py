"""L1: the pixels' changes add up to at most the budget."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from robustvit.threats.base import THREATS, Norm
from robustvit.utils.tensors import per_image

if TYPE_CHECKING:
    from torch import Tensor

# Sorting would be exact, but is several times as slow.
BISECTIONS = 22
# A step along one pixel is steepest, but gets nowhere. This share of them move together.
SHARE_OF_A_STEP = 0.01


def lowest_level(is_too_low: Callable[[Tensor], Tensor], high: Tensor, bisections: int) -> Tensor:
    """For each row, about the lowest level up to `high` that is not too low. It errs upward."""
    level = high
    for times in range(1, bisections + 1):
        lower = level - high / 2**times
        level = level.where(is_too_low(lower), lower)
    return level


def shrunk(sizes: Tensor, room: Tensor, total: Tensor, bisections: int = BISECTIONS) -> Tensor:
    """Each row of `sizes`, lowered evenly within [0, `room`] until it sums to at most `total`."""

    def lowered(amount: Tensor) -> Tensor:
        return (sizes - amount).clamp_(min=0).clamp_(max=room)

    def exceeds(amount: Tensor) -> Tensor:
        return lowered(amount).sum(1, keepdim=True) > total

    highest = sizes.amax(1, keepdim=True)
    return lowered(lowest_level(exceeds, highest, bisections) * exceeds(0 * highest))


def top_signs(gradient: Tensor, count: float | Tensor) -> Tensor:
    """The signs of about its `count` largest entries, and zeros."""
    sizes = gradient.abs().flatten(1)
    level = lowest_level(
        lambda at: (sizes >= at).sum(1, keepdim=True) > count, sizes.amax(1, keepdim=True), 10
    )
    return gradient.sign() * (sizes >= level).view(gradient.shape)


@THREATS.register
class L1(Norm):
    name, title, order = "l1", "L1", 1
    is_sparse = True

    def length(self, change: Tensor) -> Tensor:
        return change.abs().flatten(1).sum(1)  # faster than `norm`

    def steepest_ascent(self, gradient: Tensor) -> Tensor:
        sizes = gradient.abs()
        return self.normalized(gradient.sign() * (sizes == per_image(sizes.flatten(1).amax(1))))

    def ascent_within_range(self, gradient: Tensor, x: Tensor) -> Tensor:
        movable = gradient * (x < 1).where(gradient > 0, x > 0)
        return self.normalized(top_signs(movable, max(SHARE_OF_A_STEP * x.shape[1:].numel(), 1)))

    def project(self, x: Tensor, clean: Tensor, eps: float | Tensor) -> Tensor:
        """The nearest point that is within both the ball and the pixel range."""
        change = x - clean
        room, total = (
            (1 - clean).where(change > 0, clean),
            (eps + 0 * clean[:, :1, :1, :1]).flatten(1),
        )
        sizes = shrunk(change.abs().flatten(1), room.flatten(1), total).view(x.shape)
        return clean.addcmul(change.sign(), sizes).clamp_(0, 1)
