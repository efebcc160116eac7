"""Turn whatever a network returns into a row of scores for each image."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustvit.errors import RobustvitError, some_of

LOGIT_NAMES = ("logits", "logit", "cls_logits", "class_logits", "scores")


class UnusableOutput(RobustvitError):
    """The message follows the model's name."""


@dataclass
class OutputAdapter:
    """Finds the logits among several outputs, and expands one logit or a bare label."""

    # For a model that returns labels. Without it they cannot be expanded.
    classes: int | None = None
    # Whether a single output is a probability, once that has been found out.
    gives_probability: bool | None = None

    def __call__(self, network: Callable[[Tensor], Any], x: Tensor) -> Tensor:
        output = find_logits(network(x), len(x))
        if output.ndim == 2 and output.shape[1] > 1:
            return output
        if output.shape[2:].numel() > 1:
            return output  # a segmenter's
        if output.ndim > 2 and output.shape[1] > 1:
            return output.flatten(1)  # as a head of 1×1 convolutions leaves them
        if output.numel() != len(x):
            why = (
                ", for one image; a squeeze() drops that axis" if output.ndim == len(x) == 1 else ""
            )
            raise UnusableOutput(
                f"must return images×classes logits, not {tuple(output.shape)}{why}"
            )
        if not output.is_floating_point():
            return self._one_hot(output.flatten().long())
        value = output.reshape(-1, 1).float()
        if self.gives_probability is None:
            self.gives_probability = _is_probability(value) and _stays_probability(network, x)
        if not self.gives_probability:
            return torch.cat([torch.zeros_like(value), value], 1)
        if not _is_probability(value):
            raise UnusableOutput(
                "gives one output that first seemed a probability; return two logits"
            )
        return torch.cat([1 - value, value], 1)

    def _one_hot(self, labels: Tensor) -> Tensor:
        if self.classes is None:
            raise UnusableOutput("returns labels; give the number of its classes as --classes")
        if len(outside := labels[(labels < 0) | (labels >= self.classes)]):
            raise UnusableOutput(
                f"returned the label {int(outside[0])}, outside 0 to {self.classes - 1}; "
                "give the number of its classes as --classes"
            )
        return F.one_hot(labels, self.classes).float()


def find_logits(output: Any, images: int) -> Tensor:
    """By their name, or as the only part that has a row of numbers for each of the `images`."""
    if isinstance(output, Tensor):
        return output
    parts = _parts(output)
    for name in LOGIT_NAMES:
        if isinstance(parts.get(name), Tensor):
            return parts[name]
    tensors = {name: part for name, part in parts.items() if isinstance(part, Tensor)}
    rows = {
        name: part
        for name, part in tensors.items()
        if part.ndim in (1, 2) and len(part) == images and part.is_floating_point()
    }
    if len(found := rows or tensors) == 1:
        return next(iter(found.values()))
    shapes = some_of(f"{name}: {tuple(part.shape)}" for name, part in found.items())
    if not found:
        raise UnusableOutput(f"must return images×classes logits, not {type(output).__name__}")
    raise UnusableOutput(
        f"returns several tensors that could be its logits ({shapes}); "
        "return the logits alone, or under the name logits"
    )


def _parts(output: Any) -> Mapping[Any, Any]:
    if isinstance(output, Mapping):
        return output
    if hasattr(output, "_asdict"):
        return output._asdict()
    if isinstance(output, list | tuple):
        return dict(enumerate(output))
    named = {name: getattr(output, name, None) for name in LOGIT_NAMES}
    return named | getattr(output, "__dict__", {})


def _is_probability(values: Tensor) -> bool:
    return not ((values < 0) | (values > 1)).any()


@torch.no_grad()
def _stays_probability(network: Callable[[Tensor], Any], x: Tensor) -> bool:
    """A small logit lies in [0,1] too, but leaves it for images far outside the pixel range."""
    noise = torch.randn(x[:1].shape, generator=torch.Generator().manual_seed(0)).to(x)
    extremes: Iterable[Tensor] = (s * p for s in (1, -1, 100, -100) for p in (noise, noise * 0 + 1))
    return all(_is_probability(find_logits(network(image), 1)) for image in extremes)
