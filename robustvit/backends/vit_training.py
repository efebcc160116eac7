"""timm's ViT blocks in training on a CPU, each as one autograd node.

A jigsaw step has two flows of tokens. Their rows are packed together, so that each weight is
rounded, read and given its gradient once. Only attention keeps the flows apart.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from robustvit.backends import onednn
from robustvit.backends.attention import MAX_KEYS_FOR_PLAIN_ATTENTION, Attention, split_heads
from robustvit.backends.vit_blocks import can_fuse

aten = torch.ops.aten
# The images and the tokens of each flow.
Shapes = list[tuple[int, int]]


def can_pack(blocks: Sequence[Any], flows: Sequence[Tensor]) -> bool:
    return all(flow.shape[1] <= MAX_KEYS_FOR_PLAIN_ATTENTION for flow in flows) and all(
        can_fuse(block)
        and type(block.ls1) is type(block.ls2) is nn.Identity
        and all(layer.bias is not None for layer in _layers(block))
        and not any(part.p for part in block.modules() if isinstance(part, nn.Dropout))
        for block in blocks
    )


def through_packed(
    blocks: Sequence[Any], flows: Sequence[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    """Each flow after `blocks`, which pass `can_pack`. Only the products are in `dtype`."""
    shapes = [(flow.shape[0], flow.shape[1]) for flow in flows]
    with torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
        rows = torch.cat([flow.float().flatten(0, 1) for flow in flows])
        for block in blocks:
            weights = [each for layer in _layers(block) for each in (layer.weight, layer.bias)]
            rows = _Block.apply(rows, block, shapes, dtype, *weights)
        return _unpacked(rows, shapes)


def _layers(block: Any) -> tuple[Any, ...]:
    return block.norm1, block.attn.qkv, block.attn.proj, block.norm2, block.mlp.fc1, block.mlp.fc2


def _unpacked(rows: Tensor, shapes: Shapes) -> list[Tensor]:
    parts = rows.split([images * tokens for images, tokens in shapes])
    return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]


class _Norm:
    def __init__(self, layer: nn.LayerNorm, x: Tensor) -> None:
        self.x, self.shape, self.affine = x, layer.normalized_shape, (layer.weight, layer.bias)
        self.eps = layer.eps

    def forward(self, dtype: torch.dtype) -> Tensor:
        y, *self.moments = torch.native_layer_norm(self.x, self.shape, *self.affine, self.eps)
        return y.to(dtype)

    def backward(self, by_output: Tensor) -> Tensor:
        by_input, *self.gradients = aten.native_layer_norm_backward.default(
            by_output.float(), self.x, self.shape, *self.moments, *self.affine, (True,) * 3
        )
        return by_input


class _Linear:
    def __init__(self, layer: nn.Linear, x: Tensor) -> None:
        self.x, self.weight, self.bias = x, layer.weight.to(x.dtype), layer.bias.to(x.dtype)

    def forward(self) -> Tensor:
        return onednn.unpacked_linear(self.x, self.weight, self.bias)

    def backward(self, by_output: Tensor) -> Tensor:
        self.gradients = [by_output.T @ self.x, by_output.sum(0)]
        return by_output @ self.weight


class _Residual:
    """Adds a branch to the tokens. Drop path gives each image's rows one factor."""

    def __init__(self, drop_path: nn.Module, shapes: Shapes) -> None:
        self.factors = None
        if drop_path.training and not isinstance(drop_path, nn.Identity):
            drawn = [drop_path(torch.ones(images, 1)).expand(-1, n) for images, n in shapes]
            self.factors = torch.cat([each.flatten() for each in drawn])[:, None]

    def forward(self, x: Tensor, branch: Tensor) -> Tensor:
        branch = branch.float()
        return (branch if self.factors is None else branch.mul_(self.factors)).add_(x)

    def backward(self, by_output: Tensor, dtype: torch.dtype) -> Tensor:
        return (by_output if self.factors is None else by_output * self.factors).to(dtype)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, block: Any, shapes: Shapes, dtype: torch.dtype, *weights: Tensor
    ) -> Tensor:
        norm1 = _Norm(block.norm1, x)
        qkv = _Linear(block.attn.qkv, norm1.forward(dtype))
        mixed, attentions = torch.empty_like(x, dtype=dtype), []
        for flow, into in zip(*(_unpacked(r, shapes) for r in (qkv.forward(), mixed)), strict=True):
            query, key, value = split_heads(flow, block.attn.num_heads)
            attentions.append(Attention.of(query.mul_(block.attn.scale), key, value))
            into.unflatten(2, (block.attn.num_heads, -1)).copy_(attentions[-1].mixed())
        proj, add1 = _Linear(block.attn.proj, mixed), _Residual(block.drop_path1, shapes)
        norm2 = _Norm(block.norm2, add1.forward(x, proj.forward()))
        fc1 = _Linear(block.mlp.fc1, norm2.forward(dtype))
        hidden = fc1.forward()
        fc2 = _Linear(block.mlp.fc2, F.gelu(hidden, approximate=block.mlp.act.approximate))
        add2 = _Residual(block.drop_path2, shapes)
        context.layers = (norm1, qkv, proj, norm2, fc1, fc2)
        context.rest = (block, shapes, attentions, add1, hidden, add2)
        return add2.forward(norm2.x, fc2.forward())

    @staticmethod
    @once_differentiable
    def backward(context: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        norm1, qkv, proj, norm2, fc1, fc2 = layers = context.layers
        block, shapes, attentions, add1, hidden, add2 = context.rest
        del context.layers, context.rest  # autograd frees only what it saved itself
        by_hidden = fc2.backward(add2.backward(by_output, hidden.dtype))
        aten.gelu_backward.grad_input(
            by_hidden, hidden, approximate=block.mlp.act.approximate, grad_input=by_hidden
        )
        by_middle = norm2.backward(fc1.backward(by_hidden)).add_(by_output)
        by_mixed = proj.backward(add1.backward(by_middle, hidden.dtype))
        by_qkv = by_mixed.new_empty(len(by_mixed), 3, block.attn.num_heads, block.attn.head_dim)
        flows = zip(attentions, *(_unpacked(r, shapes) for r in (by_mixed, by_qkv)), strict=True)
        for attention, by_flow, into in flows:
            for part, gradient in zip(into.unbind(2), attention.backward(by_flow), strict=True):
                part.copy_(gradient)
        by_qkv[:, 0] *= block.attn.scale
        by_input = norm1.backward(qkv.backward(by_qkv.flatten(1))).add_(by_middle)
        return by_input, None, None, None, *(each for layer in layers for each in layer.gradients)
