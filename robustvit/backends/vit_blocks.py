"""timm's frozen ViT blocks as one autograd node, with their backward pass written out.

For one image, a block's layers take about a millisecond each, so the calls between them count.
The tokens stay in fp32 from block to block, and only the products are rounded.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm, Mlp
from timm.models.vision_transformer import LayerScale
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from robustvit.backends.attention import Attention, split_heads
from robustvit.backends.onednn import Linear
from robustvit.models.timm_internals import has_plain_attention

aten = torch.ops.aten


def can_fuse(block: Any) -> bool:
    mlp: Any = getattr(block, "mlp", None)
    if not (has_plain_attention(block) and type(mlp) is Mlp):
        return False
    kinds = [
        ((block.norm1, block.norm2), (nn.LayerNorm, LayerNorm)),
        ((block.ls1, block.ls2), (nn.Identity, LayerScale)),
        ((block.attn.norm, mlp.norm), (nn.Identity,)),
        ((block.attn.proj, mlp.fc1, mlp.fc2), (nn.Linear,)),
        ((mlp.act,), (nn.GELU,)),
    ]
    return all(type(part) in allowed for parts, allowed in kinds for part in parts)


def _scaled(layer: nn.Linear, scale: Tensor | None, dtype: torch.dtype) -> Linear:
    if scale is None:
        return Linear(layer.weight, layer.bias, dtype)
    bias = None if layer.bias is None else layer.bias * scale
    return Linear(layer.weight * scale[:, None], bias, dtype)


class _Norm:
    def __init__(self, layer: nn.LayerNorm) -> None:
        self.shape, self.weight, self.bias = layer.normalized_shape, layer.weight, layer.bias
        self.eps = layer.eps

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """The output, then the mean and the reciprocal deviation."""
        return torch.native_layer_norm(x, self.shape, self.weight, self.bias, self.eps)

    def backward(self, by_output: Tensor, x: Tensor, moments: Sequence[Tensor]) -> Tensor:
        return aten.native_layer_norm_backward.default(
            by_output.float(), x, self.shape, *moments, self.weight, self.bias, (True, False, False)
        )[0]


class _Block:
    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        attention, mlp = block.attn, block.mlp
        self.heads, self.dtype, self.gelu = attention.num_heads, dtype, mlp.act.approximate
        self.norm1, self.norm2 = _Norm(block.norm1), _Norm(block.norm2)
        # The queries' scale and LayerScale fold into the weights beside them.
        scale = torch.ones(attention.qkv.out_features)
        scale[: len(scale) // 3] = attention.scale
        self.qkv = _scaled(attention.qkv, scale, dtype)
        self.proj = _scaled(attention.proj, getattr(block.ls1, "gamma", None), dtype)
        self.fc1 = _scaled(mlp.fc1, None, dtype)
        self.fc2 = _scaled(mlp.fc2, getattr(block.ls2, "gamma", None), dtype)

    def forward(self, x: Tensor, for_gradient: bool) -> tuple[Tensor, tuple[Any, ...]]:
        """The output, and what the backward pass needs."""
        normed, *moments1 = self.norm1.forward(x)
        parts = split_heads(self.qkv.forward(normed), self.heads)
        if for_gradient or self.dtype != torch.float32:
            mixed = (attention := Attention.of(*parts)).mixed()
        else:
            query, key, value = parts
            mixed = F.scaled_dot_product_attention(query, key, value, scale=1.0).transpose(1, 2)
            attention = None
        middle = x + self.proj.forward(mixed.flatten(2))
        normed, *moments2 = self.norm2.forward(middle)
        hidden = self.fc1.forward(normed)
        y = middle + self.fc2.forward(F.gelu(hidden, approximate=self.gelu))
        return y, (x, moments1, attention, middle, moments2, hidden)

    def backward(self, by_output: Tensor, saved: tuple[Any, ...]) -> Tensor:
        x, moments1, attention, middle, moments2, hidden = saved
        by_hidden = aten.gelu_backward.default(
            self.fc2.backward(by_output), hidden, approximate=self.gelu
        )
        by_middle = self.norm2.backward(self.fc1.backward(by_hidden), middle, moments2)
        by_middle += by_output
        by_qkv = torch.stack(attention.backward(self.proj.backward(by_middle)), 2)
        by_normed = self.qkv.backward(by_qkv.flatten(2))
        return self.norm1.backward(by_normed, x, moments1).add_(by_middle)


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tokens: Tensor, blocks: Sequence[_Block]) -> Tensor:
        context.steps = []
        for block in blocks:
            tokens, saved = block.forward(tokens, context.needs_input_grad[0])
            if context.needs_input_grad[0]:
                context.steps.append((block, saved))
        return tokens

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        for block, saved in reversed(context.steps):
            gradient = block.backward(gradient, saved)
        return gradient, None


class FusedBlocks:
    """Several blocks in a row, each of which passes `can_fuse`."""

    def __init__(self, blocks: Sequence[Any], dtype: torch.dtype) -> None:
        self.blocks = [_Block(block, dtype) for block in blocks]

    def __call__(self, tokens: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
            return _Pass.apply(tokens.float().contiguous(), self.blocks)
