"""A ViT's attention, computed from its weights: timm's fused kernel never shows it."""

from typing import Any

from timm.layers import Attention
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor


def attends_to(network: Any, patch: tuple[int, int]) -> bool:
    return (
        type(network) is VisionTransformer
        and network.patch_embed.patch_size == patch
        and all(type(getattr(block, "attn", None)) is Attention for block in network.blocks)
    )


def has_class_attention(network: Any) -> bool:
    return (
        isinstance(network, VisionTransformer)
        and network.cls_token is not None
        and type(getattr(network.blocks[-1], "attn", None)) is Attention
    )


def _queries_and_keys(block: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    attention = block.attn
    parts = attention.qkv(block.norm1(tokens)).unflatten(2, (3, attention.num_heads, -1))
    query, key, _ = parts.permute(2, 0, 3, 1, 4)
    return attention.q_norm(query), attention.k_norm(key)


def attention_map(block: Any, tokens: Tensor) -> Tensor:
    """Images × heads × queries × keys, for the tokens that enter `block`."""
    query, key = _queries_and_keys(block, tokens)
    return (query @ key.mT * block.attn.scale).softmax(3)


def class_attention(vit: Any, x: Tensor, joined: bool) -> Tensor:
    """Images × heads × rows × columns: what the class token pays each patch in the last block.

    Joined heads are one wide head, so their logits add up before the one softmax.
    """
    tokens = vit.blocks[:-1](vit.norm_pre(vit._pos_embed(vit.patch_embed(x))))
    query, key = _queries_and_keys(vit.blocks[-1], tokens)
    logits = (query[:, :, :1] @ key.mT)[:, :, 0] * vit.blocks[-1].attn.scale
    if joined:
        logits = logits.sum(1, keepdim=True) / logits.shape[1] ** 0.5
    return logits.softmax(2)[:, :, vit.num_prefix_tokens :].unflatten(2, vit.patch_embed.grid_size)


def logits_and_attention(vit: Any, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """For each block, the log of the attention that each token pays each patch, over all heads."""
    tokens, received = vit.norm_pre(vit._pos_embed(vit.patch_embed(x))), []
    for block in vit.blocks:
        paid = attention_map(block, tokens).mean(1)[:, :, vit.num_prefix_tokens :]
        received.append(paid.clamp(min=1e-30).log())
        tokens = block(tokens)
    return vit.forward_head(vit.norm(tokens)), received
