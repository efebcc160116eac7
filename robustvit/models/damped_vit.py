"""A ViT's logits with ATT's damped gradient, which is less particular to that one network."""

from collections.abc import Callable
from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from robustvit.models.timm_internals import embedded, has_plain_attention

# The paper's factors on the gradient, in each block.
ATTENTION, BEFORE_ATTENTION, AFTER_MLP = 0.45, 0.7, 0.65
# A further factor on the tokens whose gradients are the highest and the lowest.
EXTREMES = 0.5
# Attention in the last sixth of the blocks passes no gradient, since it overfits most.
SHARE_WITH_ATTENTION = 5 / 6


def can_damp(network: Any) -> bool:
    return type(network) is VisionTransformer and all(map(has_plain_attention, network.blocks))


def damped_logits(vit: Any, x: Tensor) -> Tensor:
    """Equal to `vit(x)`. Only the gradient differs."""
    tokens = embedded(vit, x)
    for depth, block in enumerate(vit.blocks):
        attention = block.attn
        normed = _filtered(block.norm1(tokens), _damp_tokens, BEFORE_ATTENTION)
        parts = attention.qkv(normed).unflatten(2, (3, attention.num_heads, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4)
        paid = (query * attention.scale @ key.mT).softmax(3)
        is_early = depth < round(SHARE_WITH_ATTENTION * len(vit.blocks))
        paid = _filtered(paid, _damp_attention, ATTENTION) if is_early else paid.detach()
        mixed = attention.proj(attention.norm((paid @ value).transpose(1, 2).flatten(2)))
        tokens = tokens + block.ls1(mixed)
        output = _filtered(block.mlp(block.norm2(tokens)), _damp_tokens, AFTER_MLP)
        tokens = tokens + block.ls2(output)
    return vit.forward_head(vit.norm(tokens))


def _filtered(x: Tensor, damp: Callable[[Tensor, float], Tensor], factor: float) -> Tensor:
    if x.requires_grad:
        (x := x.view_as(x)).register_hook(lambda gradient: damp(gradient, factor))
    return x


def _damp_tokens(gradient: Tensor, factor: float) -> Tensor:
    """Each channel has its own two extreme tokens."""
    is_extreme = gradient == gradient.amax(1, keepdim=True)
    is_extreme |= gradient == gradient.amin(1, keepdim=True)
    return torch.where(is_extreme, gradient * EXTREMES, gradient) * factor


def _damp_attention(gradient: Tensor, factor: float) -> Tensor:
    """In each head, the rows and the columns of the two extreme entries."""

    def weights(across: int) -> Tensor:
        high, low = gradient.amax(across), gradient.amin(across)
        extremes = torch.stack([high.argmax(2), low.argmin(2)], 2)
        return torch.ones_like(high).scatter(2, extremes, EXTREMES).unsqueeze(across)

    return (gradient * (factor * weights(3))).mul_(weights(2))
