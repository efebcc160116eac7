"""AutoAttack by its authors' code."""

from dataclasses import dataclass, replace

import pyautoattack
from torch import Tensor

from robustvit.attacks.base import ATTACKS, AnyNorm, Attack, AttackedModel, WholeBatch
from robustvit.attacks.square_l2 import for_any_shape
from robustvit.config.fields import Count, PixelDistance


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class OfficialAutoAttack(AnyNorm, WholeBatch):
    """pyautoattack's standard evaluation, for figures that a leaderboard asks for.

    Croce and Hein, 2020: https://arxiv.org/abs/2003.01690

    Args:
        eps: The budget, on the [0,1] pixel scale.
        norm: The norm in which the budget is measured.
        rivals: How many of the likeliest wrong classes it aims at, one after another.
    """

    name, title = "autoattack-official", "AutoAttack, official"
    needs_reference, is_scale_invariant = False, True
    only_norms = ("linf", "l2")

    eps: PixelDistance
    rivals: Count = 9

    @property
    def max_passes(self) -> int:
        return 100 + 2 * 100 * self.rivals

    def stages(self, classes: int) -> list[Attack]:
        return [replace(self, rivals=min(self.rivals, classes - 1))]

    def caveat(self, model: AttackedModel) -> str | None:
        if (classes := model.classes) > self.rivals:
            return None
        text = f"with {classes} classes, it tries {classes - 1} of the {self.rivals} targets"
        return text if classes >= 4 else f"{text}, and leaves out APGD-T, since DLR needs four"

    def perturb(self, model: AttackedModel, x: Tensor, label: Tensor, key: Tensor) -> Tensor:
        norm, seed = self.norm.capitalize(), int(key[0]) % 2**32
        official = pyautoattack.AutoAttack(
            model, norm=norm, eps=self.eps, seed=seed, device=x.device
        )
        official.apgd_targeted.n_target_classes = official.fab.n_target_classes = self.rivals
        for_any_shape(official.square)
        if model.classes < 4:
            official.attacks_to_run.remove("apgd-t")
        return official.run_standard_evaluation(x.contiguous(), label, batch_size=len(x))[0]
