"""The fast gradient sign method."""

from dataclasses import dataclass

from torch import Tensor

from robustvit.attacks.base import ATTACKS, State, Stepper
from robustvit.config.fields import PixelDistance


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class FGSM(Stepper):
    """One step of the whole budget, along the sign of the gradient.

    Goodfellow et al., 2015: https://arxiv.org/abs/1412.6572

    Args:
        eps: The L∞ budget, on the [0,1] pixel scale.
    """

    name, title = "fgsm", "FGSM"
    starts_clean = returns_last = ignores_loss = True
    total_steps = iterations = 1

    eps: PixelDistance

    def init(self, state: State, clean_logits: Tensor) -> State:
        return {"x": state["clean"]}

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        return {"x": gradient.sign().mul_(self.eps).add_(state["clean"]).clamp_(0, 1)}
