"""Choose the recipe that fits the data, and refuse settings that it would ignore."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from robustvit.config.options import ModelSettings
from robustvit.config.preprocessing import MAX_SMALL_IMAGE_SIDE
from robustvit.config.recipe import Needs, Recipe, changed_recipe, read_recipe
from robustvit.data.labels.classes import imagenet_classes
from robustvit.data.source import DataSource
from robustvit.errors import RobustvitError, some_of
from robustvit.models.architectures import SMALL_NETWORKS, Architecture
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.specs import parse_model
from robustvit.models.unpickling import read_file
from robustvit.training.pretrained import open_pretrained
from robustvit.training.splits import TrainingData

# With fewer images than this, a ViT from scratch is far behind a pretrained one.
MIN_IMAGES_FROM_SCRATCH = 10_000


def open_recipe(name: str | Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """As `read_recipe`, but `name` may also be a checkpoint, whose recipe is then taken."""
    if not is_zipfile(name):
        return read_recipe(name, overrides)
    content = read_file(Path(name))
    if not (Checkpoint.describes(content) and content["recipe"]):
        raise RobustvitError(f"{name} has no recipe, since robustvit did not train it")
    return changed_recipe(Checkpoint.parse(content, Path(name)).recipe, overrides or {})


def fitting_recipe(
    source: DataSource,
    data: TrainingData,
    overrides: Mapping[str, Any],
    init: Sequence[str | Path],
    described: ModelSettings,
) -> str:
    are_small = max(data.typical_shape[1:]) <= MAX_SMALL_IMAGE_SIDE
    fine_tuning = "finetune-small" if are_small else "finetune"
    if not all(Path(parse_model(given).model).is_file() for given in init):
        return "finetune"  # named weights, which bring their input size
    if overrides.get("pretrained"):
        return fine_tuning
    if source.reader.recipe:
        return source.reader.recipe
    if are_small:
        is_new = _is_for_a_new_network(data, overrides, init, described)
        return "small-images" if is_new else fine_tuning
    if overrides.get("objective") == "pretext":
        return "pretext"
    is_imagenet = data.train.classes == imagenet_classes() and len(data.train) > 1_000_000
    return "imagenet-small" if is_imagenet else "finetune"


def _is_for_a_new_network(
    data: TrainingData,
    overrides: Mapping[str, Any],
    init: Sequence[str | Path],
    described: ModelSettings,
) -> bool:
    """Or for a small one. The high rates that suit those would wreck a large trained network."""
    if init:
        return open_pretrained(init[0], described).architecture.name in SMALL_NETWORKS
    return (
        len(data.train) >= MIN_IMAGES_FROM_SCRATCH
        or bool(
            overrides.keys()
            & {"pretrained", *Needs.NEW_SMALL_VIT.fields, *Needs.NEW_WEIGHTS.fields}
        )
        or overrides.get("arch") in SMALL_NETWORKS
        or overrides.get("objective") == "pretext"
    )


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
        Needs.NO_INIT: not has_init,
        Needs.SHIFTS: recipe.augmentation.augment == "shift",
        Needs.DROPPED_PATCHES: is_vit or not recipe.loss.mask_ratio,
        Needs.TRANSFORMER: architecture.family != "other",
        Needs.CO_TEACHING: recipe.loss.objective == "co-teaching",
        Needs.ADVERSARIAL: recipe.loss.adversarial is not None,
    }
    if "weight_init" in overrides and recipe.model.weight_init == "mimetic" and not is_vit:
        raise RobustvitError(f"weight_init: mimetic would have no effect without {Needs.VIT}")
    for need in is_met:
        if not is_met[need] and (given := [field for field in need.fields if field in overrides]):
            raise RobustvitError(f"{some_of(given)} would have no effect without {need}")
