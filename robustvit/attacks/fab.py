"""The targeted fast adaptive boundary attack."""

from dataclasses import dataclass, replace

from pyautoattack.fab_pt import FABAttack_PT
from torch import Tensor

from robustvit.attacks.base import ATTACKS, AnyNorm, Attack, AttackedModel, WholeBatch
from robustvit.config.fields import Count, PixelDistance


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class TargetedFAB(AnyNorm, WholeBatch):
    """Projects onto the linearised decision boundary. It runs pyautoattack's code.

    Croce and Hein, 2020: https://arxiv.org/abs/1907.02044

    Args:
        eps: The budget, on the [0,1] pixel scale.
        norm: The norm in which the budget is measured.
        steps: The number of steps toward each class.
        rivals: How many of the likeliest wrong classes it aims at, one after another.
    """

    name, title = "fab-t", "FAB-T"
    needs_reference = False
    only_norms = ("linf", "l2")

    eps: PixelDistance
    steps: Count = 100
    rivals: Count = 9

    @property
    def max_passes(self) -> int:
        return self.rivals * self.steps

    def stages(self, classes: int) -> list[Attack]:
        return [replace(self, rivals=min(self.rivals, classes - 1))]

    def perturb(self, model: AttackedModel, x: Tensor, label: Tensor, key: Tensor) -> Tensor:
        options = {"eps": self.eps, "n_iter": self.steps, "n_target_classes": self.rivals}
        fab = FABAttack_PT(
            model, norm=self.norm.capitalize(), targeted=True, device=x.device, **options
        )
        return fab.perturb(x.contiguous(), label)
