"""What the engine asks of an attack.

An attack only proposes images. The engine runs the model and decides what is a success, so a
faulty attack cannot report one that did not happen.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import asdict, dataclass, fields
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from robustvit.attacks.losses import log_odds
from robustvit.threats.norms import NORMS, Norm, NormName

# One row an image. The engine supplies `clean`, `label`, `key` (for randomness) and `age`
# (steps taken). The attack supplies `x`, the point to try next, and whatever else it needs.
State = dict[str, Tensor]
# Each trait, and the methods on which it rests.
SHARING_TRAITS = {
    "starts_clean": ("init", "loss", "view"),
    "nests": ("init", "loss", "view", "step", "last_age"),
}


@dataclass(frozen=True, kw_only=True)
class Attack(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    # Raised whenever the same parameters come to give other points, so that outcomes never mix.
    version = 1
    norm = "linf"
    uses_gradient = True
    # The first point is the clean image and the loss is the default, so its gradient is shared.
    starts_clean: ClassVar[bool] = False
    # A run with fewer `steps` is the beginning of a run with more.
    nests: ClassVar[bool] = False
    # Hands back its last point. Otherwise: its last misclassified point, or the clean image.
    returns_last: ClassVar[bool] = False
    # The model sees a transformed image, so only another model can judge the result.
    only_transfers: ClassVar[bool] = False
    finds_smallest: ClassVar[bool] = False
    # It sees through defences by itself, so its figure stands where the gradient misleads.
    is_adaptive: ClassVar[bool] = False
    # Cells that differ only in their budget run together, each on what the smaller ones left.
    shares_budgets: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        """A trait that lets the engine share work is not inherited past a change of method."""
        for trait, methods in SHARING_TRAITS.items():
            promiser = next(kind for kind in cls.__mro__ if trait in vars(kind))
            if any(
                getattr(cls, name, None) is not getattr(promiser, name, None) for name in methods
            ):
                setattr(cls, trait, False)

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            least = 1 if field.type is int else 0
            if isinstance(value, int | float) and value < least:
                raise ValueError(f"{field.name} must be {least} or more")

    @property
    def ball(self) -> Norm:
        """The norm in which it moves, and in which its distances are measured."""
        return NORMS[self.norm]

    @property
    def full_name(self) -> str:
        return self.name

    @property
    def full_title(self) -> str:
        return self.title

    @property
    def parameters(self) -> dict[str, object]:
        return asdict(self)

    @property
    def needs_fp32(self) -> bool:
        """Whether it keeps to the decision boundary, where fp32 would decide every step anyway."""
        return self.finds_smallest

    @property
    def bound(self) -> float | None:
        return getattr(self, "eps", None)

    @property
    def effort(self) -> int | None:
        """Steps or queries, as a table shows them."""
        return getattr(self, "steps", None)

    @property
    def walk(self) -> tuple[float, int] | None:
        """The size and the number of its steps, if they are fixed beforehand."""
        return None

    def allows(self, x: Tensor, clean: Tensor) -> Tensor:
        low, high = x.amin((1, 2, 3)), x.amax((1, 2, 3))  # on a CPU, aminmax is far slower
        in_range = (low >= 0) & (high <= 1)
        if self.bound is None:
            return in_range
        return in_range & self.ball.contains(x, clean, self.bound)

    @abstractmethod
    def stages(self, classes: int) -> list["Stage"]:
        """What runs, in order, each stage on the images that the earlier ones left."""

    def caveat(self, classes: int) -> str | None:
        """What had to change for a model with this few classes."""
        return None


@dataclass(frozen=True, kw_only=True)
class AnyNorm(Attack):
    """Takes its norm as a parameter. A suite can also add that to the name, as in `pgd-l2`."""

    norm: NormName = "linf"

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self).norm != "linf":  # a subclass has fixed it
            object.__setattr__(self, "norm", type(self).norm)

    @property
    def full_name(self) -> str:
        return self.name if self.norm == type(self).norm else f"{self.name}-{self.norm}"

    @property
    def full_title(self) -> str:
        return self.title if self.norm == type(self).norm else f"{self.title} ({self.ball.title})"

    @property
    def parameters(self) -> dict[str, object]:
        return {key: value for key, value in asdict(self).items() if key != "norm"}


@dataclass(frozen=True, kw_only=True)
class Stepper(Attack):
    """A state machine over batched tensors: no host syncs, fixed shapes, independent rows."""

    # Even when it crafts for transfer, it ends at its first success.
    ends_at_success: ClassVar[bool] = False
    # It wants more than a mistake, so it goes on until `is_satisfied`.
    outlasts_success = False
    # If comparing losses is all that guides it: the entry of the state that holds the one to beat.
    compares_with: ClassVar[str | None] = None
    # For an image that it does not fool, it hands back the point with the highest loss.
    keeps_peak: ClassVar[bool] = False
    # It also asks about points beyond its budget. Those are no successes, and no faults either.
    leaves_ball: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # The shared gradient is the default loss's, whatever a subclass declares.
        if cls.loss is not Stepper.loss or cls.view is not Stepper.view:
            cls.starts_clean = False

    @property
    @abstractmethod
    def last_age(self) -> int:
        """The number of steps between the first point and the last."""

    @abstractmethod
    def init(self, state: State, clean_logits: Tensor) -> State: ...

    @abstractmethod
    def step(self, state: State, loss: Tensor, gradient: Tensor) -> State:
        """The entries that change, given the loss and its gradient at `state["x"]`."""

    def loss(self, logits: Tensor, state: State) -> Tensor:
        """What each row tries to raise."""
        return log_odds(logits, state["label"])

    def view(self, x: Tensor, state: State) -> Tensor:
        """What the model is shown of `x`."""
        return x

    def is_satisfied(self, logits: Tensor, state: State) -> Tensor:
        return torch.zeros_like(state["fooled"])

    def improves(self, state: State) -> Tensor:
        """Whether `x`, if it is misclassified, should replace the success in `kept`."""
        return torch.ones_like(state["fooled"])

    def stages(self, classes: int) -> list["Stage"]:
        return [self]

    def without_scores(self) -> "Stepper":
        """What runs in its place on a model that gives only its decision."""
        return self

    @property
    def stream(self) -> str:
        """Names the random draws. It leaves out the step count, so that nested runs agree."""
        return self.full_name


class Subject(Protocol):
    """The model as a whole-batch attack sees it: an nn.Module from [0,1] images to logits."""

    classes: int

    def __call__(self, x: Tensor) -> Tensor: ...

    def with_attention(self, x: Tensor, patch: tuple[int, int]) -> tuple[Tensor, list[Tensor]]:
        """The logits and, for a ViT with such patches, each block's log attention to them."""


@dataclass(frozen=True, kw_only=True)
class WholeBatch(Attack):
    """Takes a batch from start to end by itself, in fp32, as other libraries' attacks do."""

    # Unknown code may ask for more than the tuned back ends give, such as second derivatives.
    needs_reference: ClassVar[bool] = True

    @abstractmethod
    def perturb(self, model: Subject, x: Tensor, label: Tensor, key: Tensor) -> Tensor: ...

    @property
    @abstractmethod
    def most_passes(self) -> int: ...

    def stages(self, classes: int) -> list["Stage"]:
        return [self]


@dataclass(frozen=True)
class Route:
    """Where a pass gets its gradient. The verdict is always the model's own."""

    # "own", "bpda", "inner network" or "stand-in": see `engine.routes`.
    source: str = "own"
    # The backward pass averages each activation's slope over this many times its typical input.
    smoothing: float = 0.0


@dataclass(frozen=True)
class Round:
    """One trial of a stepper for each entry of `image`. An image may have several."""

    stepper: Stepper
    image: Tensor
    route: Route
    # One row a trial. They join its state before `init`. A `salt` varies its random draws.
    inputs: State


@dataclass(frozen=True)
class Scene:
    """What an attack in rounds knows of the model and its images."""

    label: Tensor
    # The number of values in one image.
    values: int
    # The images that are not fooled yet. The engine updates it after each round.
    standing: Tensor
    # The sources of a gradient that are worth trying, the best first.
    sources: tuple[str, ...]
    clean_scores: Callable[[Route], Tensor]
    has_scores: bool
    is_misleading: bool
    is_random: bool


# Yields a round, and is sent each trial's highest loss and the point that had it.
Rounds = Generator[Round, tuple[Tensor, Tensor], None]


@dataclass(frozen=True, kw_only=True)
class InRounds(Attack):
    """Chooses what each image gets next by what its own earlier trials have reached."""

    @abstractmethod
    def rounds(self, scene: Scene) -> Rounds: ...

    @abstractmethod
    def passes(self, classes: int, undefended: bool) -> tuple[float, float]:
        """Forward and gradient passes for a typical image. Only time estimates use them."""

    def stages(self, classes: int) -> list["Stage"]:
        return [self]


Stage = Stepper | WholeBatch | InRounds
