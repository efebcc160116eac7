"""pyautoattack's standard evaluation, unchanged."""

from dataclasses import dataclass, replace

import pyautoattack
from torch import Tensor

from robustvit.attacks.base import AnyNorm, Stage, Subject, WholeBatch
from robustvit.attacks.square_l2 import for_any_shape
from robustvit.settings import PixelDistance


@dataclass(frozen=True, kw_only=True)
class OfficialAutoAttack(AnyNorm, WholeBatch):
    name, title = "autoattack-official", "AutoAttack, official"
    needs_reference = False

    eps: PixelDistance
    rivals: int = 9

    @property
    def most_passes(self) -> int:
        return 100 + 2 * 100 * self.rivals

    def stages(self, classes: int) -> list[Stage]:
        return [replace(self, rivals=min(self.rivals, classes - 1))]

    def caveat(self, classes: int) -> str | None:
        if classes > self.rivals:
            return None
        dropped = ", and targeted APGD is left out, since DLR needs four" * (classes < 4)
        return (
            f"with {classes} classes, it tries {classes - 1} of the {self.rivals} rivals{dropped}"
        )

    def perturb(self, model: Subject, x: Tensor, label: Tensor, key: Tensor) -> Tensor:
        official = pyautoattack.AutoAttack(
            model, eps=self.eps, norm=self.ball.title, seed=int(key[0]) % 2**32, device=x.device
        )
        official.apgd_targeted.n_target_classes = official.fab.n_target_classes = self.rivals
        for_any_shape(official.square)
        if model.classes < 4:
            official.attacks_to_run.remove("apgd-t")
        return official.run_standard_evaluation(x.contiguous(), label, batch_size=len(x))[0]
