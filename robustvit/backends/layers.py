"""Catch a model's calls to its layers, so that any module can run on other kernels unchanged."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robustvit.backends.profile import Profile


def pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


class Layers(TorchFunctionMode):
    """Keeps the outer layers in fp32 under autocast, and embeds patches by a matrix product.

    It holds only inside its `with` block, and only in that thread. The methods' arguments have
    torch's names, because callers may use them as keywords.
    """

    def __init__(self, dtype: torch.dtype, profile: Profile | None = None) -> None:
        self.dtype, self.profile = dtype, profile

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            func = self.linear
        elif func is F.conv2d:
            func = self.conv2d
        elif func is F.scaled_dot_product_attention:
            func = self.attention
        return func(*args, **(kwargs or {}))

    def stays_exact(self, weight: Tensor) -> bool:
        return self.profile is not None and self.profile.stays_exact(weight, self.dtype)

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self.stays_exact(weight):
            return F.linear(input, weight, bias)
        with torch.autocast(input.device.type, enabled=False):
            return F.linear(input.to(weight.dtype), weight, bias)

    def conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        window = (stride, padding, dilation, groups)
        if self.stays_exact(weight):
            with torch.autocast(input.device.type, enabled=False):
                return F.conv2d(input.to(weight.dtype), weight, bias, *window)
        height, width = weight.shape[2:]
        is_plain = (pair(padding), pair(dilation), groups, input.ndim) == ((0, 0), (1, 1), 1, 4)
        tiles = input.shape[-2] % height == input.shape[-1] % width == 0
        if not (is_plain and tiles and pair(stride) == (height, width) and height > 1):
            return F.conv2d(input, weight, bias, *window)
        # The input's gradient through such a convolution is slow in cuDNN and oneDNN alike.
        patches = input.reshape(*input.shape[:2], -1, height, input.shape[3] // width, width)
        patches = patches.permute(0, 2, 4, 1, 3, 5).flatten(3)
        y = F.linear(patches, weight.flatten(1), bias).permute(0, 3, 1, 2)
        # A user's own code may count on torch's layout.
        return y if self.profile and self.profile.is_library_model else y.contiguous()

    def attention(self, *arguments: Any, **options: Any) -> Tensor:
        return F.scaled_dot_product_attention(*arguments, **options)
