"""Targeted FAB (Croce and Hein, 2020), run by the authors' own code."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from pyautoattack.fab_pt import FABAttack_PT
from torch import Tensor

from robustvit.attacks.base import Borrowed, Stage
from robustvit.settings import PixelDistance


@dataclass(frozen=True, kw_only=True)
class TargetedFAB(Borrowed):
    name, title = "fab-t", "FAB-T"

    eps: PixelDistance
    steps: int = 100
    rivals: int = 9

    @property
    def most_passes(self) -> int:
        return self.rivals * self.steps

    def stages(self, classes: int) -> list[Stage]:
        return [replace(self, rivals=min(self.rivals, classes - 1))]

    def perturb(self, model: Callable[[Tensor], Tensor], x: Tensor, label: Tensor) -> Tensor:
        fab = FABAttack_PT(
            model,
            eps=self.eps,
            n_iter=self.steps,
            n_target_classes=self.rivals,
            targeted=True,
            device=x.device,
        )
        # It reseeds every generator, although with one restart it draws nothing.
        with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if x.is_cuda else []):
            return fab.perturb(x.contiguous(), label)


ATTACK = TargetedFAB
