"""Standard AutoAttack."""

from dataclasses import dataclass
from typing import Any

from robustvit.attacks.apgd import APGD
from robustvit.attacks.apgd_targeted import TargetedAPGD
from robustvit.attacks.base import ATTACKS, AnyNorm, Attack, AttackedModel
from robustvit.attacks.fab import TargetedFAB
from robustvit.attacks.square import Square
from robustvit.attacks.square_l2 import SquareL2
from robustvit.config.fields import Count, PixelDistance


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class AutoAttack(AnyNorm):
    """APGD-CE, APGD-T, FAB-T and Square, each on the images that the earlier ones left.

    Croce and Hein, 2020: https://arxiv.org/abs/2003.01690

    Args:
        eps: The budget, on the [0,1] pixel scale.
        norm: The norm in which the budget is measured.
        steps: The number of steps in each run of APGD and FAB.
        rivals: How many of the likeliest wrong classes APGD-T and FAB-T aim at.
        queries: The number of Square's queries.
    """

    name, title = "autoattack", "AutoAttack"
    is_composite = is_scale_invariant = True
    only_norms = ("linf", "l2")

    eps: PixelDistance
    steps: Count = 100
    rivals: Count = 9
    queries: Count = 5000

    def stages(self, classes: int) -> list[Attack]:
        shared: dict[str, Any] = {"eps": self.eps, "norm": self.norm, "steps": self.steps}
        square: Attack = SquareL2(eps=self.eps, queries=self.queries)
        if self.norm == "linf":
            square = Square(eps=self.eps, queries=self.queries, rescale_schedule=False)
        targeted = (
            TargetedAPGD(**shared, rivals=self.rivals),
            TargetedFAB(**shared, rivals=self.rivals),
        )
        return [APGD(**shared), *targeted[0].stages(classes), *targeted[1].stages(classes), square]

    def caveat(self, model: AttackedModel) -> str | None:
        return TargetedAPGD(eps=self.eps, rivals=self.rivals).caveat(model)
