"""Other ways to a gradient, for a model that masks its own.

| DataSource | The gradient is |
| --- | --- |
| own | the model's, with the scores taken before an end that squashes them |
| straight through | the model's, as if it never detached a tensor or cast one to whole numbers |
| bpda | taken at the first layer with weights, as if all before it changed nothing |
| inner network | that of the network alone, without the steps before it |
| stand-in | that of another model, which the user has named |

The top class of every such pass is the model's own, so no source can invent a success.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robustvit.attacks.multi_round import GradientSource
from robustvit.backends.smoothing import ROUNDINGS
from robustvit.evaluation.verify.predictions import is_usable
from robustvit.models.classifier import resized
from robustvit.models.shortcuts import Function

WEIGHTED_LAYERS = (F.conv2d, F.linear)
DETACHING = (Tensor.detach, torch.detach)
CASTS = (Tensor.int, Tensor.long, Tensor.short, Tensor.byte, Tensor.char, Tensor.to, Tensor.type)
# The axes that preprocessing may reverse: none, the colours, the width, or both.
REVERSALS = ((), (1,), (3,), (1, 3))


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


def aligned(pixels: Tensor, layer_input: Tensor) -> Tensor:
    """`pixels`, mirrored or in BGR for each image where `layer_input` clearly is."""
    if pixels.ndim != 4:
        return pixels
    versions = torch.stack([pixels.flip(axes) for axes in REVERSALS])
    errors = (fitted(each, layer_input) - layer_input for each in versions.detach())
    misfit = torch.stack([error.flatten(1).norm(dim=1) for error in errors])
    misfit[0] *= 0.8
    return versions[misfit.argmin(0), torch.arange(len(pixels), device=pixels.device)]


class LayerWatcher(TorchFunctionMode):
    """Watches the layers with weights during one pass on the images `x`.

    `entry(pixels, input)` replaces the input of each layer at which the images enter a network.
    With `cuts_head`, the code after the last layer gets scores that need no gradient.
    With `ignores_cuts`, detaching and casting pass a gradient on, which may change the outputs.
    """

    def __init__(
        self,
        x: Tensor,
        outputs: int,
        entry: Callable[[Tensor, Tensor], Tensor] | None = None,
        cuts_head: bool = False,
        ignores_cuts: bool = False,
    ) -> None:
        self.x, self.outputs, self.entry = x, outputs, entry
        self.cuts_head, self.ignores_cuts = cuts_head, ignores_cuts
        # The inputs of the layers at which the images enter a network.
        self.entries: list[Tensor] = []
        # The outputs of the layers that give one number for each class.
        self.heads: list[Tensor] = []
        # Whether a tensor with a gradient was detached, rounded or cast to whole numbers.
        self.has_cuts = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in WEIGHTED_LAYERS and args:
            return self._layer(func, *args, **(kwargs or {}))
        output = func(*args, **(kwargs or {}))
        may_cut = func in DETACHING or func in CASTS or func in ROUNDINGS
        if not (may_cut and args and args[0].requires_grad and isinstance(output, Tensor)):
            return output
        if func in CASTS and output.is_floating_point():
            return output
        self.has_cuts = True
        if not self.ignores_cuts or func in ROUNDINGS or output.dtype == torch.bool:
            return output
        return straight_through(args[0], output.to(args[0].dtype))

    def _layer(self, func: Any, given: Tensor, *others: Any, **options: Any) -> Tensor:
        if self._is_entry(given):
            self.entries.append(given)
            if self.entry:
                # The model's own `no_grad` block puts the old setting back when it ends.
                torch.set_grad_enabled(self.x.requires_grad)
                if (pixels := shaped_like(self.x, given)) is not None:
                    given = given.detach()
                    given = self.entry(aligned(pixels, given), given).to(given.dtype)
        output = func(given, *others, **options)
        if output.numel() != len(self.x) * self.outputs:
            return output
        self.heads.append(output.reshape(len(self.x), -1).float().clone())
        return output.detach() if self.cuts_head else output

    @property
    def scores(self) -> Tensor:
        """The last layer's scores, or the mean of several such layers'."""
        return torch.stack(self.heads).mean(0)

    def _is_entry(self, given: Tensor) -> bool:
        """The first layer, the first after a purifier, or the first of a further member."""
        if not self.entries or given.shape == self.x.shape:
            return True
        is_cut_off = self.x.requires_grad and not given.requires_grad
        return is_cut_off and given.shape == self.entries[0].shape


def straight_through(pixels: Tensor, layer_input: Tensor) -> Tensor:
    return layer_input + (pixels - pixels.detach())


def with_top_class(scores: Tensor, output: Tensor) -> Tensor:
    """`scores`, with the top class of `output` lifted just above the others where it is not."""
    plain, top = scores.detach(), output.argmax(1, keepdim=True)
    highest = plain.amax(1, keepdim=True)
    lift = highest - plain.gather(1, top) + 1e-3 * plain.abs().amax(1, keepdim=True) + 1e-20
    lifted = scores.scatter_add(1, top, lift * (plain.argmax(1, keepdim=True) != top))
    return lifted.where(is_usable(output)[:, None], torch.nan)


@dataclass(frozen=True)
class GradientSources:
    """Builds passes around `logits`, which maps [0,1] images to the competing classes' logits."""

    logits: Function
    outputs: int
    competing: Function
    # The scores are taken at the last layer, before an end that squashes or rounds them.
    uses_inner_scores: bool = False
    has_scores: bool = True
    stand_in: Function | None = None

    def through(self, source: GradientSource) -> Function:
        if source == "own":
            return self._scores
        if source == "bpda":
            return lambda x: self._scores(x, straight_through)
        guide = {
            "straight through": lambda x: self._scores(x, ignores_cuts=True),
            "inner network": lambda x: self._scores(x, fitted),
            "stand-in": self.stand_in,
        }[source]
        assert guide is not None
        return lambda x: self._guided(x, guide)

    def _scores(
        self,
        x: Tensor,
        entry: Callable[[Tensor, Tensor], Tensor] | None = None,
        ignores_cuts: bool = False,
    ) -> Tensor:
        pixels = x.detach() if entry else x
        with (
            torch.set_grad_enabled(torch.is_grad_enabled()),  # the watcher may switch it
            LayerWatcher(x, self.outputs, entry, self.uses_inner_scores, ignores_cuts) as watcher,
        ):
            output = self.logits(pixels)
        if not (self.uses_inner_scores and watcher.heads):
            return output
        return with_top_class(self.competing(watcher.scores), output.detach())

    def _guided(self, x: Tensor, guide: Function) -> Tensor:
        scores = self._scores(x.detach()).detach()
        if not self.has_scores:
            return with_top_class(guide(x), scores)
        if not x.requires_grad:
            return scores
        guiding = guide(x)
        return scores + (guiding - guiding.detach()).nan_to_num(0)
