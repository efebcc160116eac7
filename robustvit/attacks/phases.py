"""Minimum-norm attacks, which go in phases from smoothed gradients to exact ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from robustvit.attacks.base import Attack, State, Stepper
from robustvit.attacks.losses import log_odds, margin
from robustvit.attacks.step_size import on_cosine

# As shares of the logits' deviation, at the first step and at the last.
TEMPERATURE = (0.5, 0.001)


class Phase(NamedTuple):
    stepper: Stepper
    # As in `Route`.
    smoothing: float


@dataclass(frozen=True, kw_only=True)
class Phased(Attack, ABC):
    """A phase finds its `start` in the state: the shortest success so far, or the best try."""

    finds_smallest = needs_fp32 = is_scale_invariant = True

    @abstractmethod
    def phases(self, classes: int) -> Sequence[Phase]: ...


@dataclass(frozen=True, kw_only=True)
class Shortening(Stepper, ABC):
    """A phase that makes the passes from `first` up to `end`, of a run of `passes`."""

    outlasts_success = finds_smallest = needs_fp32 = returns_best = True

    first: int
    end: int
    passes: int

    @property
    def total_steps(self) -> int:
        return self.end - self.first - 1

    def progress(self, state: State) -> Tensor:
        return (state["step"] + self.first) / self.passes

    def annealed(self, state: State, first: float, last: float) -> Tensor:
        """Falls on a cosine over the whole run."""
        return on_cosine(first, last, self.progress(state), 1)

    def loss(self, logits: Tensor, state: State) -> Tensor:
        """The margin, with a gradient that at first leads toward all the likely classes."""
        hot, cold = TEMPERATURE
        spread = logits.detach().nan_to_num(0, 0, 0).std(1).clamp(min=1e-20)
        temperature = hot * (cold / hot) ** self.progress(state) * spread
        soft = log_odds(logits / temperature[:, None], state["label"]) * temperature
        return margin(logits.detach(), state["label"]) + (soft - soft.detach())

    def improves(self, state: State) -> Tensor:
        return self.threat.length(state["x"] - state["clean"]) < state["shortest"]

    def shortest(self, state: State, loss: Tensor, length: Tensor) -> Tensor:
        """The state's entry of that name after this point, whose perturbation has that `length`."""
        return state["shortest"].minimum(length.where(loss > 0, torch.inf))

    def init(self, state: State, clean_logits: Tensor) -> State:
        x = state.pop("start", state["clean"])
        return {"x": x, "shortest": x.new_full((len(x),), torch.inf)}


def spread_over(
    make: Callable[..., Shortening], passes: int, plan: Sequence[tuple[float, float]]
) -> Iterator[Phase]:
    """`plan` has each phase's smoothing, and the share of the `passes` at which it ends."""
    ends = [0, *(round(share * passes) for _, share in plan)]
    first = 0
    for (smoothing, _), (_, end) in zip(plan, pairwise(ends), strict=True):
        if end - first > 2 or end == passes:  # a short run has fewer phases
            yield Phase(make(first=first, end=end, passes=passes), smoothing)
            first = end
