"""The network that training starts from: new, pretrained, or from a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from robustvit.config.named_models import timm_name
from robustvit.config.options import ModelSettings
from robustvit.config.preprocessing import Preprocessing
from robustvit.config.recipe import ModelRecipe, Recipe
from robustvit.errors import RobustvitError, some_of
from robustvit.models.architectures import SMALL_NETWORKS, Architecture, timm_preprocessing
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.classifier import Classifier
from robustvit.models.nested import NestedPair
from robustvit.models.weights import Weights
from robustvit.training.new_weights import mimetic, set_sincos_positions, xavier
from robustvit.training.pretrained import (
    inherit,
    open_pretrained,
    pretrained_name,
    with_other_patches,
)

SIZE_FIELDS = ("embed_dim", "depth", "num_heads", "mlp_ratio")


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
            starts = [_published(recipe.model, shape)]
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
    elif recipe.model.weight_init == "mimetic" and architecture.family == "vit":
        mimetic(network)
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
    if recipe.grid is None and architecture.name not in SMALL_NETWORKS:
        preprocessing, options = timm_preprocessing(architecture.name), dict[str, Any]()
    else:
        size, options = _own_size(architecture, recipe, shape)
        preprocessing = Preprocessing(size, shape[0], crop_pct=1.0, mean=(0.5,), std=(0.25,))
    if architecture.name == "small-vit":
        options |= {key: getattr(recipe, key) for key in SIZE_FIELDS if getattr(recipe, key)}
        if recipe.pooling == "average":
            options |= {"class_token": False, "global_pool": "avg"}
    if architecture.name == "small-resnet":
        options["width"] = max(shape[1] // 2, 8)
    return replace(architecture, options=options), preprocessing


def _own_size(
    architecture: Architecture, recipe: ModelRecipe, shape: tuple[int, ...]
) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The images' size, or the nearest one that has whole patches, and the options for it."""
    sides = shape[1:] if recipe.input_size is None else (recipe.input_size,) * 2
    if architecture.family != "vit":
        return sides, {"in_chans": shape[0]}
    grid = recipe.grid or 4
    patch = tuple(max(round(side / grid), 1) for side in sides)
    size = tuple(
        side if side % step == 0 else step * grid for side, step in zip(sides, patch, strict=True)
    )
    if recipe.input_size and recipe.input_size % grid:
        raise RobustvitError(f"input_size {recipe.input_size} is not a multiple of grid {grid}")
    return size, {"in_chans": shape[0], "patch_size": patch}


def _published(recipe: ModelRecipe, shape: tuple[int, ...]) -> Checkpoint:
    """With a `grid`, a ViT takes the images at their own size, so budgets are in their pixels."""
    name = pretrained_name(recipe.arch)
    try:
        pretrained = open_pretrained(name, {})
    except RobustvitError as error:
        advice = "--recipe small-images needs no download"
        raise RobustvitError(f"{str(error).rstrip('. ')}; {advice}") from error
    if recipe.grid is None or pretrained.architecture.family != "vit":
        return pretrained
    return with_other_patches(pretrained, *_own_size(pretrained.architecture, recipe, shape))


def _freeze_positions(vit: Any, pretrained: Checkpoint | None) -> None:
    """A sine-cosine table, unless the backbone has already learnt to read other positions."""
    has_used_positions = pretrained and (
        pretrained.classes or pretrained.recipe.get("jigsaw_positions")
    )
    if not has_used_positions:
        set_sincos_positions(vit)
    # A table's class row is 0. Without a class token, only the recipe can tell.
    was_table = pretrained and pretrained.recipe.get("positions") == "sincos"
    were_learnt = vit.pos_embed[0, 0].any() if vit.num_prefix_tokens else not was_table
    vit.pos_embed.requires_grad_(bool(has_used_positions and were_learnt))
