"""Exact outputs with smoothed gradients, for any model, by catching its activation functions.

The backward pass takes each activation's mean slope over an interval around its input. A unit that
is off, but that a larger change would turn on, then still shows the way. Rounding gets the slope 1.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robustvit.models.shortcuts import Function


def _spellings(*names: str) -> set[Any]:
    in_place = tuple(f"{name}_" for name in names)
    found = (
        getattr(owner, name, None) for owner in (F, torch, Tensor) for name in names + in_place
    )
    return set(found) - {None}


RELUS = _spellings("relu")
ACTIVATIONS = RELUS | _spellings(
    *("relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus"),
    *("hardtanh", "hardswish", "hardsigmoid", "threshold", "sigmoid", "tanh", "sign"),
    *("clamp", "clamp_min", "clip"),
)
ROUNDINGS = _spellings("round", "floor", "ceil", "trunc")
# Of the width, for all but the first layer of activations. The errors of many would add up.
LATER_SHARE = 0.3


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, z: Tensor, function: Function, width: float) -> Tensor:
        # Over one channel or one token, so that no image sees another.
        size = z.abs().mean((2, 3) if z.ndim == 4 else -1, keepdim=True)
        if z.ndim == 4:  # a quiet channel can still be woken
            size = size.maximum(size.mean(1, keepdim=True))
        reach = size * width + 1e-4
        if function is torch.relu:
            slope = z.div(2 * reach).add_(0.5).clamp_(0, 1)
        else:
            slope = function(z + reach).sub_(function(z - reach)).div_(2 * reach)
        context.save_for_backward(slope)
        return function(z)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.saved_tensors[0], None, None


class _Smoothing(TorchFunctionMode):
    def __init__(self, width: float, input_shape: torch.Size, output_size: int) -> None:
        self.width, self.output_size = width, output_size
        self.input_shape, self.share = input_shape, 1.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if (func not in ACTIVATIONS and func not in ROUNDINGS) or not args:
            return func(*args, **options)
        z, *others = args
        has_tensors = any(isinstance(other, Tensor) for other in (*others, *options.values()))
        is_inner = z.requires_grad and z.ndim > 1 and z.numel() != self.output_size
        if has_tensors or not is_inner or not torch.is_grad_enabled():
            return func(*args, **options)
        is_in_place = options.pop("inplace", False) or func.__name__.endswith("_")

        def function(z: Tensor) -> Tensor:
            return func(z.clone() if is_in_place else z, *others, **options)

        if func in ROUNDINGS:
            y = function(z.detach()) + (z - z.detach())
        else:
            y = _WithSlope.apply(
                z, torch.relu if func in RELUS else function, self.width * self.share
            )
            if z.shape != self.input_shape:  # a step on the pixels is no layer
                self.share = LATER_SHARE
        return z.copy_(y) if is_in_place else y


def smoothed(logits: Function, width: float, outputs: int) -> Function:
    """`logits` with its slopes averaged over `width` times each activation's typical input.

    Whatever is applied to the model's `outputs` scores keeps its own slope.
    """

    def run(x: Tensor) -> Tensor:
        with _Smoothing(width, x.shape, len(x) * outputs):
            return logits(x)

    return run
