"""Targeted FAB (Croce and Hein, 2020), run by the authors' own code."""

from dataclasses import dataclass, replace

from pyautoattack.fab_pt import FABAttack_PT
from torch import Tensor

from robustvit.attacks.base import AnyNorm, Stage, Subject, WholeBatch
from robustvit.settings import PixelDistance


@dataclass(frozen=True, kw_only=True)
class TargetedFAB(AnyNorm, WholeBatch):
    name, title = "fab-t", "FAB-T"
    needs_reference = False

    eps: PixelDistance
    steps: int = 100
    rivals: int = 9

    @property
    def most_passes(self) -> int:
        return self.rivals * self.steps

    def stages(self, classes: int) -> list[Stage]:
        return [replace(self, rivals=min(self.rivals, classes - 1))]

    def perturb(self, model: Subject, x: Tensor, label: Tensor, key: Tensor) -> Tensor:
        fab = FABAttack_PT(
            model,
            norm=self.ball.title,
            eps=self.eps,
            n_iter=self.steps,
            n_target_classes=self.rivals,
            targeted=True,
            device=x.device,
        )
        return fab.perturb(x.contiguous(), label)
