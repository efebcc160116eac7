"""One patch of a grid may change freely."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from robustvit.config.preprocessing import MAX_SMALL_IMAGE_SIDE
from robustvit.threats.base import THREATS, ThreatModel

if TYPE_CHECKING:
    from torch import Tensor


@THREATS.register
@dataclass(frozen=True)
class Patch(ThreatModel):
    """`side` is in pixels. By default it is 1/14 of the image's side, or 1/4 of a small one's."""

    name, title, order = "patch", "one patch", 2

    side: int | None = None

    def shape(self, size: Sequence[int]) -> tuple[int, int]:
        """A patch's height and width in an image of that size, whatever the model."""
        height, width = (
            self.side or max(s // (14 if s > MAX_SMALL_IMAGE_SIDE else 4), 1) for s in size
        )
        return height, width

    def sum_by_patch(self, values: Tensor) -> Tensor:
        """Images × patches, row by row."""
        from torch.nn.functional import avg_pool2d

        sums = avg_pool2d(values, self.shape(values.shape[2:]), ceil_mode=True, divisor_override=1)
        return sums.sum(1).flatten(1)

    def contains(self, x: Tensor, clean: Tensor, eps: float | None) -> Tensor:
        return (self.sum_by_patch((x != clean).float()) > 0).sum(1) <= 1
