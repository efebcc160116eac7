"""Choose the recipe that fits the data, and refuse settings that it would ignore."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from robustvit.data.label_spaces import imagenet_classes
from robustvit.data.preprocessing import LARGEST_SMALL_IMAGE
from robustvit.data.published import layout_name
from robustvit.data.sources import Source
from robustvit.errors import RobustvitError, some_of
from robustvit.models.architectures import Architecture
from robustvit.models.description import parse_model
from robustvit.training.recipe import Recipe
from robustvit.training.splits import TrainingData


def fitting_recipe(
    source: Source, data: TrainingData, overrides: Mapping[str, Any], init: Sequence[str | Path]
) -> str:
    if overrides.get("pretrained") or not all(Path(parse_model(s)[1]).is_file() for s in init):
        return "finetune"  # named weights
    if isinstance(source.data, str | Path):
        if source.is_named and source.data == "digits":
            return "digits"
        if name := layout_name(Path(source.data)):
            return name
    if max(data.typical_shape[1:]) <= LARGEST_SMALL_IMAGE:
        return "small-images"
    if overrides.get("objective") == "pretext":
        return "pretext"
    is_imagenet = data.train.classes == imagenet_classes() and len(data.train) > 1_000_000
    return "imagenet-small" if is_imagenet else "finetune"


def refuse_ignored(
    overrides: Mapping[str, Any], recipe: Recipe, architecture: Architecture, inherits: bool
) -> None:
    is_new, is_vit = not inherits and not recipe.pretrained, architecture.family == "vit"
    needs = {
        ("eta", "mask_ratio", "jigsaw_positions"): (recipe.has_branch, "--jigsaw"),
        ("jigsaw_positions", "positions", "grid"): (is_vit, "a ViT"),
        ("embed_dim", "depth", "num_heads", "mlp_ratio"): (
            is_new and architecture.name == "small-vit",
            "a new small-vit",
        ),
        ("grid", "weight_init"): (is_new, "new weights"),
        ("mask_ratio",): (is_vit or not recipe.mask_ratio, "a ViT; a Swin sees every patch"),
        ("drop_path",): (architecture.family != "other", "a ViT or a Swin"),
        ("forget_rate",): (recipe.objective == "co-teaching", "co-teaching"),
        ("adversarial_steps",): (recipe.adversarial is not None, "--adversarial"),
    }
    for fields, (is_met, what) in needs.items():
        if not is_met and (given := [field for field in fields if field in overrides]):
            raise RobustvitError(f"{some_of(given)} would have no effect without {what}")
