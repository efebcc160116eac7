"""Cheaper ways to compute the same logits, for architectures that we know."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from timm.layers import Attention
from timm.models.resnet import ResNet
from timm.models.swin_transformer import SwinTransformer
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

Function = Callable[[Tensor], Tensor]


def body_and_head(network: Any) -> tuple[Function, Function] | None:
    """The network in two parts, so that the head can stay in fp32. None if it is unknown."""
    if any(map(_is_altered, network.modules())):
        return None
    if type(network) in (VisionTransformer, SwinTransformer):
        return partial(features, network), network.forward_head
    if type(network) is ResNet:
        return _folded_resnet(network), network.forward_head
    return None


def _is_altered(module: nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks)
    return any(hooks) or any(name.startswith("forward") for name in vars(module))


def _reads_class_token_only(vit: Any) -> bool:
    last = vit.blocks[-1]
    return (
        vit.global_pool == "token"
        and vit.attn_pool is None
        and type(last) is Block
        and type(last.attn) is Attention
        and type(last.attn.qkv) is nn.Linear
        and type(last.attn.q_norm) is type(last.attn.k_norm) is nn.Identity
        and getattr(last.attn, "gate", None) is None
    )


def features(network: Any, x: Tensor) -> Tensor:
    """As much of timm's `forward_features` as `forward_head` reads."""
    if type(network) is VisionTransformer:
        return features_of_patches(network, network.patch_embed(x))
    return network.forward_features(x)


def features_of_patches(vit: Any, patches: Tensor) -> Tensor:
    tokens = vit.norm_pre(vit.patch_drop(vit._pos_embed(patches)))
    *earlier, last = vit.blocks
    for block in earlier:
        tokens = block(tokens)
    if _reads_class_token_only(vit):
        return vit.norm(_class_token_through(last, tokens))
    return vit.norm(last(tokens))


def _class_token_through(block: Any, tokens: Tensor) -> Tensor:
    """The head reads one token, so the last block needs only that token's query and MLP.

    With a single query, keys and values need not be projected either: the query is carried back
    through the keys' weights, and the values' weights are applied after the tokens are averaged.
    """
    attention, normed = block.attn, block.norm1(tokens)
    to_query, to_key, to_value = attention.qkv.weight.unflatten(0, (3, attention.num_heads, -1))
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


def _folded_resnet(resnet: Any) -> Function:
    """A copy with each BatchNorm folded into its convolution, laid out channels last."""
    stages = ("conv1", "bn1", "act1", "maxpool", "layer1", "layer2", "layer3", "layer4")
    body = nn.Sequential(*(getattr(resnet, name) for name in stages))
    try:
        body = fuse(body)  # type: ignore[assignment]
    except (torch.fx.proxy.TraceError, TypeError):  # some variants' layers cannot be traced
        return resnet.forward_features
    body.requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return lambda x: body(x.contiguous(memory_format=torch.channels_last))
