"""Attacks that work in rounds, and choose each image's next trials by how its earlier ones went."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from robustvit.attacks.base import Attack, State, Stepper

# Where a gradient comes from. `evaluation.probe.gradient_sources` explains each one.
GradientSource = Literal["plain", "own", "straight through", "bpda", "inner network", "stand-in"]


@dataclass(frozen=True)
class Route:
    """How a round gets its gradients. The model's own output always decides a success."""

    source: GradientSource = "own"
    # The backward pass averages each activation's slope over this many times its typical input.
    smoothing: float = 0.0


# What an attack without rounds gets: the model's outputs and gradient, whatever they are worth.
PLAIN = Route("plain")


@dataclass(frozen=True)
class Round:
    """One trial of `stepper` for each entry of `image`. An image may have several.

    The reprs of `stepper` and `route` seed the trials' draws, so renaming either changes outcomes.
    """

    stepper: Stepper
    image: Tensor
    route: Route
    # One row for each trial, added to its state before `init`. A `salt` varies its random draws.
    inputs: State


@dataclass(frozen=True)
class RoundContext:
    """What the attack knows of the model and the images."""

    label: Tensor
    # The number of values in one image.
    values: int
    # A mask of the images that are not fooled yet. It is updated after each round.
    remaining: Tensor
    # The sources of a gradient that are worth trying, the best first.
    sources: tuple[GradientSource, ...]
    clean_scores: Callable[[Route], Tensor]
    has_scores: bool
    masks_gradient: bool
    is_random: bool


# Yields a round, and is sent each trial's highest loss and the point that had it.
Rounds = Generator[Round, tuple[Tensor, Tensor], None]


@dataclass(frozen=True, kw_only=True)
class MultiRound(Attack, ABC):
    is_composite = True

    @abstractmethod
    def rounds(self, context: RoundContext) -> Rounds: ...

    @abstractmethod
    def passes(self, undefended: bool) -> tuple[float, float]:
        """Forward and gradient passes for a typical image. Only time estimates use them."""
