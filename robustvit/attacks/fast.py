"""Short APGD runs on the margin to each likely rival, after Minimum-Margin (Gao et al., 2022)."""

from dataclasses import dataclass

from torch import Tensor

from robustvit.attacks.apgd_targeted import TowardRival
from robustvit.attacks.base import Attack, Stage, State
from robustvit.attacks.losses import logit_of
from robustvit.settings import PixelDistance


class MarginToRival(TowardRival):
    def loss(self, logits: Tensor, state: State) -> Tensor:
        return logit_of(logits, state["rival"]) - logit_of(logits, state["label"])


@dataclass(frozen=True, kw_only=True)
class Fast(Attack):
    name, title = "fast", "Fast"

    eps: PixelDistance
    steps: int = 30
    later_steps: int = 20
    rivals: int = 9

    def stages(self, classes: int) -> list[Stage]:
        # The likeliest rivals decide most images, so the others get fewer steps.
        return [
            MarginToRival(
                eps=self.eps, steps=self.steps if rank <= 3 else self.later_steps, rank=rank
            )
            for rank in range(1, min(self.rivals, classes - 1) + 1)
        ]
