"""The basic iterative method (Kurakin et al., 2017): signed steps from the clean image."""

from dataclasses import dataclass

from torch import Tensor

from robustvit.attacks.base import AnyNorm, State, Stepper
from robustvit.attacks.step_size import step_for
from robustvit.settings import PixelDistance


@dataclass(frozen=True, kw_only=True)
class BIM(AnyNorm, Stepper):
    name, title = "bim", "BIM"
    starts_clean = nests = returns_last = True

    eps: PixelDistance
    steps: int = 10
    # Unless it is stated, it follows the budget.
    step_size: PixelDistance = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_size is None:
            object.__setattr__(self, "step_size", step_for(self.eps, self.steps))

    @property
    def walk(self) -> tuple[float, int]:
        return self.step_size, self.steps

    @property
    def last_age(self) -> int:
        return self.steps

    def init(self, state: State, clean_logits: Tensor) -> State:
        return {"x": state["clean"]}

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        moved = state["x"] + self.step_size * self.ball.ascent(gradient)
        return {"x": self.ball.project(moved, state["clean"], self.eps)}
