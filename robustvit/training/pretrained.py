"""Weights that training starts from, and how they pass into a new network."""

import logging
from pathlib import Path
from typing import Any

from timm.layers import resample_abs_pos_embed
from timm.models.swin_transformer import SwinTransformer, checkpoint_filter_fn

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


def with_resized_positions(
    weights: Weights, vit: Any, pretrained: Checkpoint, interpolation: str = "bicubic"
) -> Weights:
    if "pos_embed" not in weights or weights["pos_embed"].shape == vit.pos_embed.shape:
        return weights
    patch = vit.patch_embed.patch_size
    positions = resample_abs_pos_embed(
        weights["pos_embed"],
        list(vit.patch_embed.grid_size),
        [side // step for side, step in zip(pretrained.preprocessing.size, patch, strict=True)],
        num_prefix_tokens=0 if vit.no_embed_class else vit.num_prefix_tokens,
        interpolation=interpolation,
    )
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
