"""Other ways to a gradient, for a model whose own one misleads.

| Source | The gradient is |
| --- | --- |
| own | the model's |
| bpda | taken at the first layer with weights, as if all before it changed nothing |
| inner network | that of the network alone, without the steps before it |
| stand-in | that of another model, which the user has named |

The top class of every such pass is the model's own, so no route can invent a success.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robustvit.models.classifier import resized
from robustvit.models.shortcuts import Function

WEIGHTED_LAYERS = (F.conv2d, F.linear)


def shaped_like(x: Tensor, layer_input: Tensor) -> Tensor | None:
    """The images `x` in the shape of a layer's input, if that can be a version of them."""
    if layer_input.ndim == 4 and len(layer_input) == len(x):
        channels = layer_input.shape[1]
        if channels != x.shape[1]:
            if not {channels, x.shape[1]} <= {1, 3}:
                return None
            x = x.mean(1, keepdim=True).expand(-1, channels, -1, -1)
        return resized(x, tuple(layer_input.shape[2:]))
    is_flattened = layer_input.shape == (len(x), x.shape[1:].numel())
    return x.flatten(1) if is_flattened else None


def fitted(pixels: Tensor, layer_input: Tensor) -> Tensor:
    """`pixels`, scaled and shifted in each channel to be as near to `layer_input` as they can."""
    axes = (2, 3) if pixels.ndim == 4 else (1,)
    plain, wanted = pixels.detach(), layer_input.detach().float()
    centre, level = plain.mean(axes, keepdim=True), wanted.mean(axes, keepdim=True)
    spread = (plain - centre).square().sum(axes, keepdim=True).clamp(min=1e-12)
    scale = ((plain - centre) * (wanted - level)).sum(axes, keepdim=True) / spread
    return (pixels - centre) * scale + level


class Taps(TorchFunctionMode):
    """Watches the layers with weights during one pass on the images `x`.

    `entry(pixels, input)` replaces the input of each layer at which the images enter a network.
    With `cuts_head`, the code after the last layer gets scores that need no gradient.
    """

    def __init__(
        self,
        x: Tensor,
        outputs: int,
        entry: Callable[[Tensor, Tensor], Tensor] | None = None,
        cuts_head: bool = False,
    ) -> None:
        self.x, self.outputs, self.entry, self.cuts_head = x, outputs, entry, cuts_head
        self.first_input: Tensor | None = None
        # The outputs of the layers that give one number for each class.
        self.heads: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in WEIGHTED_LAYERS or not args:
            return func(*args, **(kwargs or {}))
        given, *others = args
        if self.first_input is None:
            self.first_input = given
        # An input of the images' shape may also be what a purifying network has made of them.
        if self.entry and (given.shape == self.x.shape or self._is_entry(given)):
            # The model's own `no_grad` block puts the old setting back when it ends.
            torch.set_grad_enabled(self.x.requires_grad)
            if (pixels := shaped_like(self.x, given)) is not None:
                given = self.entry(pixels, given.detach()).to(given.dtype)
        output = func(given, *others, **(kwargs or {}))
        if output.numel() != len(self.x) * self.outputs:
            return output
        self.heads.append(output.reshape(len(self.x), -1).float().clone())
        return output.detach() if self.cuts_head else output

    def _is_entry(self, given: Tensor) -> bool:
        """The first layer, or the first of another member of an ensemble."""
        return given.shape == self.first_input.shape and not given.requires_grad  # type: ignore[union-attr]


def straight_through(pixels: Tensor, layer_input: Tensor) -> Tensor:
    return layer_input + (pixels - pixels.detach())


def decided(scores: Tensor, output: Tensor) -> Tensor:
    """`scores`, with the top class of `output` lifted just above the others where it is not."""
    plain, top = scores.detach(), output.argmax(1, keepdim=True)
    highest = plain.amax(1, keepdim=True)
    lift = highest - plain.gather(1, top) + 1e-3 * plain.abs().amax(1, keepdim=True) + 1e-20
    lifted = scores.scatter_add(1, top, lift * (plain.argmax(1, keepdim=True) != top))
    return lifted.where(output.amax(1, keepdim=True).isfinite(), torch.nan)


@dataclass(frozen=True)
class Routes:
    """Builds passes around `logits`, which maps [0,1] images to the competing classes' logits."""

    logits: Function
    outputs: int
    competing: Function
    # The scores are taken at the last layer, before an end that squashes or rounds them.
    uses_inner_scores: bool = False
    has_scores: bool = True
    stand_in: Function | None = None

    def through(self, source: str) -> Function:
        if source == "own":
            return self._scores
        if source == "bpda":
            return lambda x: self._scores(x, straight_through)
        guide = self.stand_in if source == "stand-in" else self._inner_network
        assert guide is not None
        return lambda x: self._guided(x, guide)

    def _scores(self, x: Tensor, entry: Callable[[Tensor, Tensor], Tensor] | None = None) -> Tensor:
        with (
            torch.set_grad_enabled(torch.is_grad_enabled()),  # a tap may switch it
            Taps(x, self.outputs, entry, self.uses_inner_scores) as taps,
        ):
            output = self.logits(x.detach() if entry else x)
        if not (self.uses_inner_scores and taps.heads):
            return output
        return decided(self.competing(taps.heads[-1]), output.detach())

    def _inner_network(self, x: Tensor) -> Tensor:
        return self._scores(x, fitted)

    def _guided(self, x: Tensor, guide: Function) -> Tensor:
        scores = self._scores(x.detach()).detach()
        if not self.has_scores:
            return decided(guide(x), scores)
        if not x.requires_grad:
            return scores
        guiding = guide(x)
        return scores + (guiding - guiding.detach()).nan_to_num(0)
