"""The basic iterative method."""

from dataclasses import dataclass

from torch import Tensor

from robustvit.attacks.base import ATTACKS, AnyNorm, State, Stepper
from robustvit.attacks.step_size import step_for
from robustvit.config.fields import Count, PixelDistance


@ATTACKS.register
@dataclass(frozen=True, kw_only=True)
class BIM(AnyNorm, Stepper):
    """Steps of steepest ascent from the clean image.

    Kurakin et al., 2017: https://arxiv.org/abs/1607.02533

    Args:
        eps: The budget, on the [0,1] pixel scale.
        norm: The norm in which the budget is measured.
        steps: The number of steps.
        step_size: The length of a step. By default it follows the budget.
    """

    name, title = "bim", "BIM"
    starts_clean = shares_prefix = returns_last = ignores_loss = True

    eps: PixelDistance
    steps: Count = 10
    step_size: PixelDistance = None  # type: ignore[assignment]  # set below

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_size is None:
            object.__setattr__(self, "step_size", step_for(self.eps, self.steps))

    @property
    def fixed_steps(self) -> tuple[float, int]:
        return self.step_size, self.steps

    def init(self, state: State, clean_logits: Tensor) -> State:
        return {"x": state["clean"]}

    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        moved = state["x"] + self.step_size * self.threat.steepest_ascent(gradient)
        return {"x": self.threat.project(moved, state["clean"], self.eps)}
