"""A faster gradient through a network's first convolution, for a CPU pass that is not tuned.

With so few input channels, oneDNN's own backward pass wastes most of each vector.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from robustvit.backends import onednn
from robustvit.backends.layers import pair

Backward = Callable[[Tensor, torch.Size], Tensor]


def find_stem(network: nn.Module) -> str | None:
    """The name of a convolution that gains from `fast_stem`."""
    for name, part in network.named_modules():
        if type(part) is nn.Conv2d and part.in_channels <= onednn.MAX_STEM_CHANNELS:
            is_plain = part.padding_mode == "zeros" and not isinstance(part.padding, str)
            gains = _is_thin(part) or (part.stride != (1, 1) and onednn.is_available())
            is_unaltered = "forward" not in vars(part) and isinstance(part.weight, nn.Parameter)
            return name if is_plain and gains and is_unaltered and part.groups == 1 else None
    return None


@contextmanager
def fast_stem(layer: Any) -> Iterator[None]:
    """Within the block, `layer` has the same outputs and its weights must not change."""
    backward: Backward = partial(_folded, layer)
    if not _is_thin(layer):
        window = onednn.Window(pair(layer.padding), layer.stride, layer.dilation)
        backward = onednn.Convolution(layer.weight, None, window, torch.float32).backward
    vars(layer)["forward"] = lambda input: _Stem.apply(input, layer, backward)
    try:
        yield
    finally:
        del layer.forward


def _is_thin(layer: nn.Conv2d) -> bool:
    """Whether a window has no more values than the layer has outputs."""
    return layer.weight.shape[1:].numel() <= layer.out_channels


def _folded(layer: Any, by_output: Tensor, shape: torch.Size) -> Tensor:
    by_window = layer.weight.flatten(1).T @ by_output.flatten(-2)
    return F.fold(
        by_window, shape[-2:], layer.kernel_size, layer.dilation, layer.padding, layer.stride
    )


class _Stem(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: nn.Conv2d, backward: Backward) -> Tensor:
        context.backward_pass, context.shape = backward, x.shape
        return nn.Conv2d.forward(layer, x)

    @staticmethod
    @once_differentiable
    def backward(context: Any, by_output: Tensor) -> tuple[Tensor, None, None]:
        return context.backward_pass(by_output, context.shape), None, None
