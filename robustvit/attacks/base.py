"""What the engine asks of an attack.

An attack only proposes images. The engine runs the model and decides what is a success, so a
faulty attack cannot report one that did not happen.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from robustvit.attacks.geometry import is_within
from robustvit.attacks.losses import log_odds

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
        return (
            in_range
            if self.bound is None
            else in_range & is_within(x, clean, self.bound, self.norm)
        )

    @abstractmethod
    def stages(self, classes: int) -> list["Stage"]:
        """What runs, in order, each stage on the images that the earlier ones left."""

    def caveat(self, classes: int) -> str | None:
        """What had to change for a model with this few classes."""
        return None


@dataclass(frozen=True, kw_only=True)
class Stepper(Attack):
    """A state machine over batched tensors: no host syncs, fixed shapes, independent rows."""

    # Even when it crafts for transfer, it ends at its first success.
    ends_at_success: ClassVar[bool] = False
    # It wants more than a mistake, so it goes on until `is_satisfied`.
    outlasts_success = False
    # If comparing losses is all that guides it: the entry of the state that holds the one to beat.
    compares_with: ClassVar[str | None] = None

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

    @property
    def stream(self) -> str:
        """Names the random draws. It leaves out the step count, so that nested runs agree."""
        return self.name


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


Stage = Stepper | WholeBatch
