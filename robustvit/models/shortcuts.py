"""Cheaper ways to compute the same logits, for architectures that we know."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

from robustvit.models.ensemble import MeanLogits

Function = Callable[[Tensor], Tensor]
STOCK_PACKAGES = (
    *("torch.nn.modules.", "timm.models.", "timm.layers."),
    *("torchvision.models.", "torchvision.ops.", "robustvit.models."),
)


def is_stock(network: nn.Module) -> bool:
    """Built only of the libraries' own layers, unaltered, so its passes have no side effects."""
    return not any(map(_is_altered, network.modules())) and all(
        type(part).__module__.startswith(STOCK_PACKAGES)
        and getattr(type(part).forward, "__module__", "").startswith(STOCK_PACKAGES)
        for part in network.modules()
    )


@dataclass(frozen=True)
class VitShortcut:
    vit: Any
    # What all tokens go through. A back end may put something faster in their place.
    whole_blocks: Sequence[Function]

    def __call__(self, x: Tensor) -> Tensor:
        found = features_of_patches(self.vit, self.vit.patch_embed(x), self.whole_blocks)
        return self.vit.forward_head(found)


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
        return VitShortcut(network, _whole_blocks(network))
    if is_stock(network) and any(
        type(part) in (nn.BatchNorm2d, nn.ReLU) for part in network.modules()
    ):
        with suppress(Exception):  # tracing fails in many ways on layers that look at their input
            # Each BatchNorm folds into a copy of its convolution. The wrapper takes fx's writes.
            return fuse(nn.Sequential(network).eval(), inplace=True).requires_grad_(False)
    return network


def _is_altered(module: nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks)
    return any(hooks) or any(name.startswith("forward") for name in vars(module))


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


def _whole_blocks(vit: Any) -> list[Any]:
    return list(vit.blocks)[: -1 if _reads_class_token_only(vit) else None]


def features(network: Any, x: Tensor) -> Tensor:
    """As much of timm's `forward_features` as `forward_head` reads."""
    if type(network) is VisionTransformer:
        return features_of_patches(network, network.patch_embed(x))
    return network.forward_features(x)


def features_of_patches(
    vit: Any, patches: Tensor, whole_blocks: Sequence[Function] | None = None
) -> Tensor:
    tokens = vit.norm_pre(vit.patch_drop(vit._pos_embed(patches)))
    for block in _whole_blocks(vit) if whole_blocks is None else whole_blocks:
        tokens = block(tokens)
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
