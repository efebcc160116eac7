"""Cheaper ways to compute the same logits, for architectures that we know."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

from robustvit.models.ensemble import MeanLogits
from robustvit.models.timm_internals import (
    blocks_for_all_tokens,
    each_through,
    embedded,
    final_features,
)

Function = Callable[[Tensor], Tensor]
LIBRARY_PACKAGES = (
    *("torch.nn.modules.", "timm.models.", "timm.layers."),
    *("torchvision.models.", "torchvision.ops.", "robustvit.models."),
    *("transformers.models.", "transformers.activations"),
)


def is_library_model(network: nn.Module) -> bool:
    """Built only of the libraries' own layers, unaltered, so its passes have no side effects."""
    return not any(map(_is_altered, network.modules())) and all(
        type(part).__module__.startswith(LIBRARY_PACKAGES)
        and getattr(type(part).forward, "__module__", "").startswith(LIBRARY_PACKAGES)
        for part in network.modules()
    )


@dataclass(frozen=True)
class VitShortcut:
    vit: Any
    # What all tokens go through. A back end may put something faster in their place.
    whole_blocks: Sequence[Function]

    def __call__(self, x: Tensor) -> Tensor:
        (tokens,) = each_through(self.whole_blocks, [embedded(self.vit, x)])
        return self.vit.forward_head(final_features(self.vit, tokens))


@dataclass(frozen=True)
class EnsembleShortcut:
    ensemble: MeanLogits
    networks: Sequence[Function]

    def __call__(self, x: Tensor) -> Tensor:
        return self.ensemble.mean_of(self.networks, x)


def shortcut(network: Any) -> Function:
    """A cheaper function with a frozen network's outputs, or else the network itself."""
    if type(network) is MeanLogits:
        return EnsembleShortcut(network, [shortcut(member.network) for member in network.members])
    if type(network) is VisionTransformer and not any(map(_is_altered, network.modules())):
        return VitShortcut(network, blocks_for_all_tokens(network))
    if is_library_model(network) and any(
        type(part) in (nn.BatchNorm2d, nn.ReLU) for part in network.modules()
    ):
        with suppress(Exception):  # tracing fails in many ways on layers that look at their input
            # Each BatchNorm folds into a copy of its convolution. The wrapper takes fx's writes.
            return fuse(nn.Sequential(network).eval(), inplace=True).requires_grad_(False)
    return network


def _is_altered(module: nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks)
    # A plain function's wrapper is ours, but the code that it calls is not.
    return (
        any(hooks)
        or callable(vars(module).get("function"))
        or any(name.startswith("forward") for name in vars(module))
    )
