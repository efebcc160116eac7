"""The parts of timm's ViT that are computed here by hand, from its private methods and weights.

They give the attention, which timm's fused kernel never shows, and a cheaper last block. When a new
timm changes its ViT, this file, `damped_vit.py` and `backends/vit_*.py` are the ones to check.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

# Takes some blocks and several batches of tokens, and gives each batch after those blocks.
BlockRunner = Callable[[Sequence[Any], Sequence[Tensor]], list[Tensor]]


def has_patch_attention(network: Any, patch: tuple[int, int]) -> bool:
    return (
        type(network) is VisionTransformer
        and network.patch_embed.patch_size == patch
        and all(type(getattr(block, "attn", None)) is Attention for block in network.blocks)
    )


def has_class_attention(network: Any) -> bool:
    return (
        isinstance(network, VisionTransformer)
        and (network.cls_token is not None or network.global_pool == "avg")
        and type(getattr(network.blocks[-1], "attn", None)) is Attention
    )


def embedded(vit: Any, x: Tensor) -> Tensor:
    """The tokens that enter the first block."""
    return first_tokens(vit, vit.patch_embed(x))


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

    A ViT that averages its tokens instead shows the mean of what they pay.
    Joined heads are one wide head, so their logits add up before the one softmax.
    """
    tokens = vit.blocks[:-1](embedded(vit, x))
    query, key = _queries_and_keys(vit.blocks[-1], tokens)
    logits = (
        (query if vit.cls_token is None else query[:, :, :1]) @ key.mT * vit.blocks[-1].attn.scale
    )
    if joined:
        logits = logits.sum(1, keepdim=True) / logits.shape[1] ** 0.5
    paid = logits.softmax(3).mean(2)
    return paid[:, :, vit.num_prefix_tokens :].unflatten(2, vit.patch_embed.grid_size)


def logits_and_attention(vit: Any, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """For each block, the log of the attention that each token pays each patch, over all heads."""
    tokens, received = embedded(vit, x), []
    for block in vit.blocks:
        paid = attention_map(block, tokens).mean(1)[:, :, vit.num_prefix_tokens :]
        received.append(paid.clamp(min=1e-30).log())
        tokens = block(tokens)
    return vit.forward_head(vit.norm(tokens)), received


def has_plain_attention(block: Any) -> bool:
    return (
        type(block) is Block
        and type(block.attn) is Attention
        and type(block.attn.qkv) is nn.Linear
        and type(block.attn.q_norm) is type(block.attn.k_norm) is nn.Identity
        and getattr(block.attn, "gate", None) is None
    )


def _reads_class_token_only(vit: Any) -> bool:
    is_token = vit.global_pool == "token" and vit.attn_pool is None
    return is_token and has_plain_attention(vit.blocks[-1])


def blocks_for_all_tokens(vit: Any) -> list[Any]:
    return list(vit.blocks)[: -1 if _reads_class_token_only(vit) else None]


def each_through(blocks: Sequence[Any], flows: Sequence[Tensor]) -> list[Tensor]:
    return [reduce(lambda tokens, block: block(tokens), blocks, flow) for flow in flows]


def features(network: Any, x: Tensor, run: BlockRunner = each_through) -> Tensor:
    """As much of timm's `forward_features` as `forward_head` reads."""
    if type(network) is not VisionTransformer:
        return network.forward_features(x)
    (tokens,) = run(blocks_for_all_tokens(network), [first_tokens(network, network.patch_embed(x))])
    return final_features(network, tokens)


def first_tokens(vit: Any, patches: Tensor) -> Tensor:
    """The tokens for the first block, from embedded patches."""
    return vit.norm_pre(vit.patch_drop(vit._pos_embed(patches)))


def final_features(vit: Any, tokens: Tensor) -> Tensor:
    """The features for the head, from the tokens after `blocks_for_all_tokens`."""
    if _reads_class_token_only(vit):
        tokens = _class_token_through(vit.blocks[-1], tokens)
    return vit.norm(tokens)


def _class_token_through(block: Any, tokens: Tensor) -> Tensor:
    """The head reads one token, so the last block needs only that token's query and MLP.

    With a single query, keys and values need not be projected either: the query is carried back
    through the keys' weights, and the values' weights are applied after the tokens are averaged.
    """
    attention, normed = block.attn, block.norm1(tokens)
    weight = attention.qkv.weight
    to_query, to_key, to_value = weight.view(3, attention.num_heads, -1, weight.shape[1])
    query = torch.einsum("bd,hed->bhe", normed[:, 0], to_query)
    query_bias, value_bias = 0, 0
    if attention.qkv.bias is not None:  # the keys' bias cancels in the softmax
        query_bias, _, value_bias = attention.qkv.bias.view(3, attention.num_heads, -1)
    probe = torch.einsum("bhe,hed->bhd", (query + query_bias) * attention.scale, to_key)
    averaged = (probe @ normed.mT).softmax(2) @ normed
    mixed = torch.einsum("bhd,hed->bhe", averaged, to_value) + value_bias
    mixed = attention.proj(attention.norm(mixed.flatten(1)[:, None]))
    token = tokens[:, :1] + block.drop_path1(block.ls1(mixed))
    return token + block.drop_path2(block.ls2(block.mlp(block.norm2(token))))


def add_positions(vit: Any, patches: Tensor) -> Tensor:
    """The class token and the patches, with their positional embeddings."""
    return vit._pos_embed(patches)
