"""Standard L∞ AutoAttack (Croce and Hein, 2020): four attacks, each on what the last one left."""

from dataclasses import dataclass

from robustvit.attacks.apgd import APGD
from robustvit.attacks.apgd_targeted import TargetedAPGD
from robustvit.attacks.base import Attack, Stage
from robustvit.attacks.fab import TargetedFAB
from robustvit.attacks.square import Square
from robustvit.settings import PixelDistance


@dataclass(frozen=True, kw_only=True)
class AutoAttack(Attack):
    name, title = "autoattack", "AutoAttack"

    eps: PixelDistance
    steps: int = 100
    rivals: int = 9
    queries: int = 5000

    def stages(self, classes: int) -> list[Stage]:
        return [
            APGD(eps=self.eps, steps=self.steps),
            *TargetedAPGD(eps=self.eps, steps=self.steps, rivals=self.rivals).stages(classes),
            *TargetedFAB(eps=self.eps, steps=self.steps, rivals=self.rivals).stages(classes),
            Square(eps=self.eps, queries=self.queries, rescale_schedule=False),
        ]

    def caveat(self, classes: int) -> str | None:
        return TargetedAPGD(eps=self.eps, rivals=self.rivals).caveat(classes)
