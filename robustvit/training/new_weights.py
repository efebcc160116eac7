"""The first weights of a network that is trained from scratch."""

from typing import Any

import torch
from timm.layers import build_sincos2d_pos_embed
from torch import Tensor, nn

from robustvit.errors import RobustvitError
from robustvit.models.timm_internals import has_plain_attention

# On a grid of a few patches, most of the usual table's waves would be too long to tell them apart.
USUAL_TEMPERATURE, SMALL_GRID_TEMPERATURE = 10_000, 10


def xavier(network: nn.Module) -> None:
    """As the Jigsaw-ViT authors start their noisy-label model and its jigsaw head."""
    for name, part in network.named_modules():
        if isinstance(part, nn.Linear) or name == "patch_embed.proj":
            weight: Any = part.weight
            nn.init.xavier_uniform_(weight.view(len(weight), -1))
        if isinstance(part, nn.Linear) and part.bias is not None:
            nn.init.zeros_(part.bias)
    if (class_token := getattr(network, "cls_token", None)) is not None:
        nn.init.normal_(class_token, std=0.02)


@torch.no_grad()
def mimetic(vit: Any) -> None:
    """Attention that starts as a trained one looks (Trockman and Kolter, 2023).

    A token attends to those that are like it or near it, and subtracts some of what it finds.
    """
    _orthogonal(vit.patch_embed.proj, 1)
    set_sincos_positions(vit, SMALL_GRID_TEMPERATURE)
    width = vit.embed_dim
    for block in filter(has_plain_attention, vit.blocks):
        attention, mlp = block.attn, block.mlp
        for layer, gain in (
            (attention.qkv, 0.7),
            (attention.proj, 0.3),
            (mlp.fc1, 0.7),
            (mlp.fc2, 0.5),
        ):
            _orthogonal(layer, gain)
        queries, keys, values = attention.qkv.weight.view(3, attention.num_heads, -1, width)
        for query, key in zip(queries, keys, strict=True):
            wanted = 0.7 * (torch.eye(width) + torch.randn(width, width) / width**0.5)
            left, sizes, right = torch.linalg.svd(wanted)
            query.copy_((left * sizes.sqrt()).T[: len(query)])
            key.copy_((sizes.sqrt()[:, None] * right)[: len(key)])
        attention.proj.weight -= 0.8 * values.flatten(0, 1).T


def _orthogonal(layer: Any, gain: float) -> None:
    """Its outputs have `gain` times the deviation of its inputs."""
    weight: Tensor = layer.weight.view(len(layer.weight), -1)
    nn.init.orthogonal_(weight, gain * max(weight.shape[0] / weight.shape[1], 1) ** 0.5)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


@torch.no_grad()
def set_sincos_positions(vit: Any, temperature: float = USUAL_TEMPERATURE) -> None:
    if vit.embed_dim % 4:
        raise RobustvitError("sincos positions need an embed_dim that is a multiple of 4")
    grid = list(vit.patch_embed.grid_size)
    table = build_sincos2d_pos_embed(grid, dim=vit.embed_dim, temperature=temperature)
    vit.pos_embed.zero_()[0, -len(table) :] = table
