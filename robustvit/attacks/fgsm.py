"""The fast gradient sign method (Goodfellow et al., 2015)."""

from dataclasses import dataclass

from torch import Tensor

from robustvit.attacks.base import State, Stepper
from robustvit.settings import PixelDistance


@dataclass(frozen=True, kw_only=True)
class FGSM(Stepper):
    name, title = "fgsm", "FGSM"
    starts_clean = returns_last = True

    eps: PixelDistance

    @property
    def last_age(self) -> int:
        return 1

    @property
    def effort(self) -> int:
        return 1

    def init(self, state: State, clean_logits: Tensor) -> State:
        return {"x": state["clean"]}

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        return {"x": (state["clean"] + self.eps * gradient.sign()).clamp(0, 1)}
