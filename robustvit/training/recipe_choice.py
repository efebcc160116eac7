"""Choose the recipe that fits the data, and refuse settings that it would ignore."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from robustvit.config.preprocessing import MAX_SMALL_IMAGE_SIDE
from robustvit.config.recipe import Needs, Recipe
from robustvit.data.labels.classes import imagenet_classes
from robustvit.data.source import DataSource
from robustvit.errors import RobustvitError, some_of
from robustvit.models.architectures import Architecture
from robustvit.models.specs import parse_model
from robustvit.training.splits import TrainingData


def fitting_recipe(
    source: DataSource, data: TrainingData, overrides: Mapping[str, Any], init: Sequence[str | Path]
) -> str:
    if overrides.get("pretrained") or not all(Path(parse_model(s).model).is_file() for s in init):
        return "finetune"  # named weights
    if source.reader.recipe:
        return source.reader.recipe
    if max(data.typical_shape[1:]) <= MAX_SMALL_IMAGE_SIDE:
        return "small-images"
    if overrides.get("objective") == "pretext":
        return "pretext"
    is_imagenet = data.train.classes == imagenet_classes() and len(data.train) > 1_000_000
    return "imagenet-small" if is_imagenet else "finetune"


def refuse_ignored(
    overrides: Mapping[str, Any], recipe: Recipe, architecture: Architecture, has_init: bool
) -> None:
    """Refuse the fields among `overrides` that would have no effect on this run."""
    is_new, is_vit = not has_init and not recipe.model.pretrained, architecture.family == "vit"
    is_met = {
        Needs.JIGSAW: recipe.has_branch,
        Needs.VIT: is_vit,
        Needs.NEW_SMALL_VIT: is_new and architecture.name == "small-vit",
        Needs.NEW_WEIGHTS: is_new,
        Needs.DROPPED_PATCHES: is_vit or not recipe.loss.mask_ratio,
        Needs.TRANSFORMER: architecture.family != "other",
        Needs.CO_TEACHING: recipe.loss.objective == "co-teaching",
        Needs.ADVERSARIAL: recipe.loss.adversarial is not None,
    }
    for need in is_met:
        if not is_met[need] and (given := [field for field in need.fields if field in overrides]):
            raise RobustvitError(f"{some_of(given)} would have no effect without {need}")
