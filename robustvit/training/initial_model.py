"""The network that training starts from: new, pretrained, or from a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from timm.layers import build_sincos2d_pos_embed
from torch import nn

from robustvit.config.named_models import timm_name
from robustvit.config.options import ModelSettings
from robustvit.config.preprocessing import Preprocessing
from robustvit.config.recipe import ModelRecipe, Needs, Recipe
from robustvit.errors import RobustvitError, some_of
from robustvit.models.architectures import SMALL_NETWORKS, Architecture, timm_preprocessing
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.classifier import Classifier
from robustvit.models.nested import NestedPair
from robustvit.models.weights import Weights
from robustvit.training.pretrained import inherit, open_pretrained, pretrained_name


@dataclass(frozen=True)
class InitialModel:
    model: Classifier
    architecture: Architecture
    # One entry for each network: the jigsaw head that came with it, if any.
    jigsaw_heads: list[Weights | None]
    # The `data` entries of the checkpoints that it came from.
    ancestry: tuple[dict[str, Any] | None, ...] = ()


def initial_model(
    recipe: Recipe,
    classes: tuple[str, ...],
    shape: tuple[int, ...],
    init: Sequence[str | Path] = (),
    settings: ModelSettings | None = None,
) -> InitialModel:
    starts = [open_pretrained(given, settings or {}) for given in init]
    if recipe.loss.objective != "co-teaching":
        if len(starts) > 1:
            raise RobustvitError("only co-teaching takes two --init checkpoints")
        if recipe.model.pretrained and not starts:
            starts = [open_pretrained(pretrained_name(recipe.model.arch), {})]
        return _single(recipe, classes, shape, starts[0] if starts else None)
    if len(starts) != 2:
        raise RobustvitError("co-teaching starts from two trained models; give --init twice")
    for given, pretrained in zip(init, starts, strict=True):
        if unknown := [name for name in classes if name not in pretrained.classes]:
            problem = f"{given} cannot rank images of the unknown classes {some_of(unknown)}"
            raise RobustvitError(f"{problem}; --classes FILE names the outputs of bare weights")
    first, second = (_single(recipe, classes, shape, pretrained) for pretrained in starts)
    has_same_input = first.model.preprocessing == second.model.preprocessing
    if first.architecture != second.architecture or not has_same_input:
        raise RobustvitError(f"{init[0]} and {init[1]} differ in architecture or preprocessing")
    if first.architecture.family == "other":
        raise RobustvitError("co-teaching needs ViT or Swin checkpoints")
    pair = first.model.variant(network=NestedPair(first.model.network, second.model.network))
    architecture = replace(first.architecture, nested_pair=True)
    heads = first.jigsaw_heads + second.jigsaw_heads
    return InitialModel(pair, architecture, heads, first.ancestry + second.ancestry)


def _single(
    recipe: Recipe, classes: tuple[str, ...], shape: tuple[int, ...], pretrained: Checkpoint | None
) -> InitialModel:
    if pretrained:
        architecture, preprocessing = pretrained.architecture, pretrained.preprocessing
    else:
        architecture, preprocessing = _fresh(recipe.model, shape)
    changes = {"size": recipe.model.input_size, "crop_pct": recipe.model.crop_pct}
    preprocessing = preprocessing.updated({k: v for k, v in changes.items() if v is not None})
    options = architecture.options | {"num_classes": len(classes)}
    if architecture.family != "other":
        options |= {"img_size": preprocessing.size, "drop_path_rate": recipe.model.drop_path}
    architecture = replace(architecture, options=options)

    network = architecture.build()
    if not isinstance(network.get_classifier(), nn.Module):
        raise RobustvitError(f"{architecture.name} has two heads; choose one without distillation")
    if architecture.family == "vit":
        check_patches_fit(network, preprocessing)
    if pretrained:
        inherit(network, classes, pretrained)
    elif recipe.model.weight_init == "xavier":
        xavier(network)
    if recipe.model.positions == "sincos" and architecture.family == "vit":
        _freeze_positions(network, pretrained)
    model = Classifier(network, preprocessing, classes)
    if pretrained:
        return InitialModel(model, architecture, [pretrained.jigsaw], (pretrained.data,))
    return InitialModel(model, architecture, [None])


def check_patches_fit(vit: Any, preprocessing: Preprocessing) -> None:
    patch = vit.patch_embed.patch_size
    if any(side % step for side, step in zip(preprocessing.size, patch, strict=True)):
        raise RobustvitError(f"input_size must be a multiple of the patch size, {patch[0]}")


def _fresh(recipe: ModelRecipe, shape: tuple[int, ...]) -> tuple[Architecture, Preprocessing]:
    architecture = Architecture(timm_name(recipe.arch))
    is_own = architecture.name in SMALL_NETWORKS
    if recipe.grid is None and not is_own:
        preprocessing, options = timm_preprocessing(architecture.name), dict[str, Any]()
    else:  # the images keep their own size, to the nearest that the grid divides
        grid = recipe.grid or 4
        sides = shape[1:] if recipe.input_size is None else (recipe.input_size,) * 2
        patch = tuple(max(round(side / grid), 1) for side in sides)
        size = tuple(side * grid for side in patch) if architecture.family == "vit" else sides
        if recipe.input_size and size != sides:
            raise RobustvitError(f"input_size {recipe.input_size} is not a multiple of grid {grid}")
        preprocessing = Preprocessing(size, shape[0], crop_pct=1.0, mean=(0.5,), std=(0.25,))
        options = {"in_chans": shape[0]}
        if architecture.family == "vit":
            options["patch_size"] = patch
    if architecture.name == "small-vit":
        options |= {k: getattr(recipe, k) for k in Needs.NEW_SMALL_VIT.fields if getattr(recipe, k)}
    if architecture.name == "small-resnet":
        options["width"] = max(shape[1] // 2, 8)
    return replace(architecture, options=options), preprocessing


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


def _freeze_positions(vit: Any, pretrained: Checkpoint | None) -> None:
    """A sine-cosine table, unless the backbone has already learnt to read other positions."""
    has_used_positions = pretrained and (
        pretrained.classes or pretrained.recipe.get("jigsaw_positions")
    )
    if not has_used_positions:
        if vit.embed_dim % 4:
            raise RobustvitError("sincos positions need an embed_dim that is a multiple of 4")
        table = build_sincos2d_pos_embed(list(vit.patch_embed.grid_size), dim=vit.embed_dim)
        with torch.no_grad():
            vit.pos_embed.zero_()[0, -len(table) :] = table
    were_learnt = has_used_positions and vit.pos_embed[0, 0].any()  # the table's class row is 0
    vit.pos_embed.requires_grad_(bool(were_learnt))
