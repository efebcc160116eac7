"""Auto-PGD on the targeted DLR loss."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from robustvit.attacks.apgd import APGD
from robustvit.attacks.base import ATTACKS, AnyNorm, Attack, AttackedModel, State
from robustvit.attacks.losses import targeted_dlr, without
from robustvit.config.fields import Count, PixelDistance


@dataclass(frozen=True, kw_only=True)
class APGDTowardClass(APGD):
    rank: int  # 1 is the likeliest wrong class of the clean image

    @property
    def stream(self) -> str:
        return f"apgd-t{self.rank}"

    def init(self, state: State, clean_logits: Tensor) -> State:
        targets = without(clean_logits, state["label"]).topk(self.rank, dim=1).indices
        return APGD.init(self, state, clean_logits) | {"target": targets[:, -1]}

    def loss(self, logits: Tensor, state: State) -> Tensor:
        return targeted_dlr(logits, state["label"], state["target"])


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class TargetedAPGD(AnyNorm):
    """One run of APGD toward each of the likeliest wrong classes.

    Croce and Hein, 2020: https://arxiv.org/abs/2003.01690

    Args:
        eps: The budget, on the [0,1] pixel scale.
        norm: The norm in which the budget is measured.
        steps: The number of steps toward each class.
        rivals: How many of the likeliest wrong classes it aims at, one after another.
    """

    name, title = "apgd-t", "APGD-T"

    eps: PixelDistance
    steps: Count = 100
    rivals: Count = 9

    def stages(self, classes: int) -> list[Attack]:
        ranks = range(1, min(self.rivals, classes - 1) + 1)
        toward = partial(APGDTowardClass, eps=self.eps, norm=self.norm, steps=self.steps)
        return [toward(rank=rank) for rank in ranks]

    def caveat(self, model: AttackedModel) -> str | None:
        changes, classes = [], model.classes
        if classes <= self.rivals:
            changes.append(f"its targeted attacks try {classes - 1} of the {self.rivals} targets")
        if classes < 4:
            changes.append("the logit margin replaces DLR, which needs four classes")
        return f"with {classes} classes, {' and '.join(changes)}" if changes else None
