"""L0: the number of values that change, by any amount. A colour pixel has three."""

from __future__ import annotations

from typing import TYPE_CHECKING

from robustvit.threats.base import THREATS, ThreatModel

if TYPE_CHECKING:
    from torch import Tensor


@THREATS.register
class L0(ThreatModel):
    name, title, order = "l0", "L0", 0

    def length(self, change: Tensor) -> Tensor:
        return change.flatten(1).sign().abs_().sum(1)

    def contains(self, x: Tensor, clean: Tensor, eps: float | None) -> Tensor:
        return x.new_ones(len(x)).bool() if eps is None else self.length(x - clean) <= eps
