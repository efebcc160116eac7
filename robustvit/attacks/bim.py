"""The basic iterative method (Kurakin et al., 2017): signed steps from the clean image."""

from dataclasses import dataclass

from torch import Tensor

from robustvit.attacks.base import State, Stepper
from robustvit.attacks.geometry import ascent, project
from robustvit.settings import PixelDistance

USUAL_STEP = PixelDistance(2 / 255)


@dataclass(frozen=True, kw_only=True)
class BIM(Stepper):
    name, title = "bim", "BIM"
    starts_clean = nests = returns_last = True

    eps: PixelDistance
    steps: int = 10
    step_size: PixelDistance = USUAL_STEP

    @property
    def last_age(self) -> int:
        return self.steps

    def init(self, state: State, clean_logits: Tensor) -> State:
        return {"x": state["clean"]}

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        moved = state["x"] + self.step_size * ascent(gradient, self.norm)
        return {"x": project(moved, state["clean"], self.eps, self.norm)}
