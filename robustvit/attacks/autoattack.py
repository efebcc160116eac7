"""Standard AutoAttack (Croce and Hein, 2020): four attacks, each on what the last one left."""

from dataclasses import dataclass
from typing import Any

from robustvit.attacks.apgd import APGD
from robustvit.attacks.apgd_targeted import TargetedAPGD
from robustvit.attacks.base import AnyNorm, Stage
from robustvit.attacks.fab import TargetedFAB
from robustvit.attacks.square import Square
from robustvit.attacks.square_l2 import SquareL2
from robustvit.settings import PixelDistance


@dataclass(frozen=True, kw_only=True)
class AutoAttack(AnyNorm):
    name, title = "autoattack", "AutoAttack"

    eps: PixelDistance
    steps: int = 100
    rivals: int = 9
    queries: int = 5000

    def stages(self, classes: int) -> list[Stage]:
        shared: dict[str, Any] = {"eps": self.eps, "norm": self.norm, "steps": self.steps}
        return [
            APGD(**shared),
            *TargetedAPGD(**shared, rivals=self.rivals).stages(classes),
            *TargetedFAB(**shared, rivals=self.rivals).stages(classes),
            Square(eps=self.eps, queries=self.queries, rescale_schedule=False)
            if self.norm == "linf"
            else SquareL2(eps=self.eps, queries=self.queries),
        ]

    def caveat(self, classes: int) -> str | None:
        return TargetedAPGD(eps=self.eps, rivals=self.rivals).caveat(classes)
