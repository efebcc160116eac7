"""Weights that training starts from, and how they pass into a new network."""

import logging
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import resample_abs_pos_embed
from timm.models.swin_transformer import SwinTransformer, checkpoint_filter_fn
from torch import Tensor

from robustvit.config.named_models import named_models, timm_name
from robustvit.config.options import ModelSettings
from robustvit.errors import RobustvitError
from robustvit.models.architectures import SMALL_NETWORKS
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.loading import load_checkpoint
from robustvit.models.weights import Weights, load_weights

log = logging.getLogger(__name__)


def open_pretrained(given: str | Path, settings: ModelSettings) -> Checkpoint:
    name, pretrained = load_checkpoint(given, settings)
    if pretrained.architecture.nested_pair or pretrained.architecture.segmenter:
        held = "a segmenter" if pretrained.architecture.segmenter else "two networks"
        raise RobustvitError(f"{name} holds {held}, and cannot start a run")
    return pretrained


def pretrained_name(arch: str) -> str:
    if arch in SMALL_NETWORKS:
        raise RobustvitError(f"{arch} has no pretrained weights; use --recipe small-images")
    return arch if arch in named_models() else f"timm:{timm_name(arch)}"


def with_other_patches(
    pretrained: Checkpoint, size: tuple[int, ...], options: dict[str, Any]
) -> Checkpoint:
    """A ViT for images of `size`, whose `patch_size` and `in_chans` are those in `options`.

    It sees each patch as the original would see that patch enlarged.
    """
    old, weights = pretrained.preprocessing, dict(pretrained.model)
    if (kernel := weights.get("patch_embed.proj.weight")) is None:
        raise RobustvitError(f"{pretrained.architecture.name} has no plain patches for a grid")
    height, width = patch = options["patch_size"]
    pixels = torch.eye(height * width).view(-1, 1, height, width)
    enlarged = F.interpolate(pixels, kernel.shape[2:], mode="bicubic", antialias=True)[:, 0]
    small = torch.einsum("ocyx,pyx->ocp", kernel, enlarged).unflatten(2, patch)
    changes = {"size": size, "channels": options["in_chans"], "crop_pct": 1.0}
    if options["in_chans"] != old.channels:  # grey, which the original would see in each channel
        small = small.sum(1, keepdim=True)
        changes |= {"mean": (fmean(old.mean),), "std": (fmean(old.std),)}
    weights["patch_embed.proj.weight"] = small
    old_grid = [side // step for side, step in zip(old.size, kernel.shape[2:], strict=True)]
    grid = [side // step for side, step in zip(size, patch, strict=True)]
    weights["pos_embed"] = _resized(weights["pos_embed"], old_grid, grid, "bicubic")
    architecture = replace(
        pretrained.architecture, options=pretrained.architecture.options | options
    )
    return replace(
        pretrained, model=weights, architecture=architecture, preprocessing=old.updated(changes)
    )


def _resized(positions: Tensor, old: list[int], new: list[int], interpolation: str) -> Tensor:
    prefix = positions.shape[1] - old[0] * old[1]
    return resample_abs_pos_embed(positions, new, old, prefix, interpolation)


def with_resized_positions(
    weights: Weights, vit: Any, pretrained: Checkpoint, interpolation: str = "bicubic"
) -> Weights:
    if "pos_embed" not in weights or weights["pos_embed"].shape == vit.pos_embed.shape:
        return weights
    patch = vit.patch_embed.patch_size
    old = [side // step for side, step in zip(pretrained.preprocessing.size, patch, strict=True)]
    positions = _resized(weights["pos_embed"], old, list(vit.patch_embed.grid_size), interpolation)
    return weights | {"pos_embed": positions}


def inherit(network: Any, classes: tuple[str, ...], pretrained: Checkpoint) -> None:
    """Copy the backbone, resize its positions, and keep the head's rows for known classes."""
    head = network.get_classifier()
    prefix = next(name for name, part in network.named_modules() if part is head) + "."
    weights = {key: value for key, value in pretrained.model.items() if not key.startswith(prefix)}
    weights = with_resized_positions(weights, network, pretrained)
    row_of = {name: row for row, name in enumerate(pretrained.classes)}
    known = [at for at, name in enumerate(classes) if name in row_of]
    for key, fresh in head.state_dict().items():
        rows = weights[prefix + key] = fresh.clone()
        if known:
            rows[known] = pretrained.model[prefix + key][[row_of[classes[at]] for at in known]]
    # A small input shrinks a Swin's bias tables. Some timm releases know its layout by the head.
    if isinstance(network, SwinTransformer):
        weights = checkpoint_filter_fn(weights, network)
    load_weights(network, weights, "the starting weights")
    counts = f"{len(known)} of the {len(classes)}"
    log.info("The starting weights know %s classes; the rest start anew.", counts)
