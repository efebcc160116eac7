"""Auto-PGD on the targeted DLR loss, once for each likely rival (Croce and Hein, 2020)."""

from dataclasses import dataclass

from torch import Tensor

from robustvit.attacks.apgd import APGD
from robustvit.attacks.base import AnyNorm, Stage, State
from robustvit.attacks.losses import targeted_dlr, without
from robustvit.settings import PixelDistance


@dataclass(frozen=True, kw_only=True)
class TowardRival(APGD):
    rank: int  # 1 is the likeliest wrong class of the clean image

    @property
    def stream(self) -> str:
        return f"apgd-t{self.rank}"

    def init(self, state: State, clean_logits: Tensor) -> State:
        rivals = without(clean_logits, state["label"]).topk(self.rank, dim=1).indices
        return APGD.init(self, state, clean_logits) | {"rival": rivals[:, -1]}

    def loss(self, logits: Tensor, state: State) -> Tensor:
        return targeted_dlr(logits, state["label"], state["rival"])


@dataclass(frozen=True, kw_only=True)
class TargetedAPGD(AnyNorm):
    name, title = "apgd-t", "APGD-T"

    eps: PixelDistance
    steps: int = 100
    rivals: int = 9

    def stages(self, classes: int) -> list[Stage]:
        ranks = range(1, min(self.rivals, classes - 1) + 1)
        return [
            TowardRival(eps=self.eps, norm=self.norm, steps=self.steps, rank=rank) for rank in ranks
        ]

    def caveat(self, classes: int) -> str | None:
        changes = []
        if classes <= self.rivals:
            changes.append(f"its targeted attacks try {classes - 1} of the {self.rivals} rivals")
        if classes < 4:
            changes.append("the logit margin replaces DLR, which needs four classes")
        return f"with {classes} classes, {' and '.join(changes)}" if changes else None
