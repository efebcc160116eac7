"""Everything that decides a trained model, apart from its data and its seed.

Users type a recipe's fields as flat keys, which docs/recipes.md explains.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from robustvit.config.fields import (
    AnyCase,
    Count,
    NonNegative,
    Number,
    OneOrMore,
    PixelDistance,
    Share,
    WholeNumber,
)
from robustvit.config.parsing import flat_fields, flat_values, parse
from robustvit.config.preprocessing import Preprocessing
from robustvit.config.yaml_files import find_yaml, read_yaml
from robustvit.errors import RobustvitError

# Each group says one thing in several units, so setting one clears the others.
ALTERNATIVES = (("epochs", "steps"), ("warmup_share", "warmup_epochs", "warmup_steps"))
MAX_NOISE = 2


class Needs(StrEnum):
    """Marks a field that has an effect only in some runs. Other runs refuse to be given it."""

    CLASSIFIER = "a classifier"
    JIGSAW = "--jigsaw"
    VIT = "a ViT"
    NEW_SMALL_VIT = "a new small-vit"
    NEW_WEIGHTS = "new weights"
    NO_INIT = "a network of the recipe's own; --init brings one"
    SHIFTS = "augment: shift"
    DROPPED_PATCHES = "a ViT; a Swin sees every patch"
    TRANSFORMER = "a ViT or a Swin"
    CO_TEACHING = "co-teaching"
    ADVERSARIAL = "--adversarial"

    @property
    def fields(self) -> list[str]:
        marks = {k: getattr(f.type, "__metadata__", ()) for k, f in flat_fields(Recipe).items()}
        return [name for name in marks if self in marks[name]]


T = TypeVar("T")
ForClassifiers = Annotated[T, Needs.CLASSIFIER]
ForJigsaw = Annotated[ForClassifiers[T], Needs.JIGSAW]
ForSmallVit = Annotated[ForClassifiers[T], Needs.NEW_SMALL_VIT]
ForNewWeights = Annotated[ForClassifiers[T], Needs.NEW_WEIGHTS]


@dataclass(frozen=True)
class ModelRecipe:
    arch: str = "deit-small"
    pretrained: bool = False
    input_size: Count | None = None
    crop_pct: ForClassifiers[Number | None] = None
    grid: Annotated[ForClassifiers[Count | None], Needs.NO_INIT, Needs.VIT] = None
    embed_dim: ForSmallVit[Count | None] = None
    depth: ForSmallVit[Count | None] = None
    num_heads: ForSmallVit[Count | None] = None
    mlp_ratio: ForSmallVit[NonNegative | None] = None
    pooling: ForSmallVit[AnyCase[Literal["token", "average"]]] = "token"
    positions: Annotated[ForClassifiers[AnyCase[Literal["learned", "sincos"]]], Needs.VIT] = (
        "learned"
    )
    weight_init: ForNewWeights[AnyCase[Literal["timm", "xavier", "mimetic"]]] = "timm"
    drop_path: Annotated[Share, Needs.TRANSFORMER] = 0.0

    def __post_init__(self) -> None:
        if self.crop_pct is not None:
            Preprocessing(crop_pct=self.crop_pct)


@dataclass(frozen=True)
class LossRecipe:
    objective: AnyCase[Literal["supervised", "pretext", "co-teaching", "segmentation"]] = (
        "supervised"
    )
    jigsaw: ForClassifiers[bool] = False
    eta: ForJigsaw[NonNegative] = 0.1
    mask_ratio: Annotated[ForJigsaw[Share], Needs.DROPPED_PATCHES] = 0.5
    jigsaw_positions: Annotated[ForJigsaw[bool], Needs.VIT] = False
    adversarial: PixelDistance | None = None
    adversarial_steps: Annotated[ForClassifiers[Count], Needs.ADVERSARIAL] = 3
    noise: ForClassifiers[NonNegative | None] = None
    forget_rate: Annotated[ForClassifiers[Share], Needs.CO_TEACHING] = 0.2
    smoothing: Share = 0.1

    def __post_init__(self) -> None:
        if self.adversarial and self.objective != "supervised":
            raise ValueError(f"adversarial training does not combine with {self.objective}")
        if self.noise and (self.adversarial or self.objective != "supervised"):
            raise ValueError("noise combines only with plain supervised training")
        if self.noise and self.noise > MAX_NOISE:
            raise ValueError(
                f"pixels run from 0 to 1, so a noise of {self.noise:g} would drown them"
            )


@dataclass(frozen=True)
class OptimizationRecipe:
    epochs: Count | None = None
    steps: Count | None = None
    min_steps: Count | None = None
    batch_size: Count = 128
    optimizer: AnyCase[Literal["adamw", "muon", "sgd"]] = "adamw"
    learning_rate: NonNegative = 1e-3
    rate_batch: Count | None = None
    scale_all_rates: bool = False
    head_rate_factor: NonNegative = 1.0
    warmup_rate: NonNegative = 1e-6
    final_rate: NonNegative = 1e-6
    warmup_share: Share | None = None
    warmup_epochs: WholeNumber | None = None
    warmup_steps: WholeNumber | None = None
    rate_curve: AnyCase[Literal["cosine", "linear", "polynomial"]] = "cosine"
    schedule: AnyCase[Literal["step", "epoch"]] = "step"
    betas: OneOrMore[Share] = (0.9, 0.999)
    weight_decay: NonNegative = 0.05
    decay_everything: bool = False
    clip_gradient: NonNegative | None = None
    ema_decay: ForClassifiers[Share | None] = None
    mixed_precision: bool = True
    validate_every: Count | None = None
    tie_images: ForClassifiers[WholeNumber] = 0

    def __post_init__(self) -> None:
        for group in ALTERNATIVES:
            if sum(getattr(self, name) is not None for name in group) > 1:
                raise ValueError(f"give only one of {', '.join(group)}")
        if self.epochs is None and self.steps is None:
            raise ValueError("give epochs or steps")
        if len(self.betas) != 2:
            raise ValueError("betas are two numbers from 0 to below 1")
        if self.optimizer == "sgd" and self.betas != OptimizationRecipe.betas:
            raise ValueError("betas would have no effect on sgd")


@dataclass(frozen=True)
class AugmentationRecipe:
    augment: AnyCase[Literal["crop", "shift", "none"]] = "crop"
    smallest_crop: ForClassifiers[Number] = 0.08
    max_shift: Annotated[ForClassifiers[Share], Needs.SHIFTS] = 0.125
    flip: bool = True
    alternate_flips: Annotated[ForClassifiers[bool], Needs.SHIFTS] = False
    rand_augment: ForClassifiers[str | None] = None
    erasing: ForClassifiers[Share] = 0.0
    mixup: ForClassifiers[NonNegative] = 0.0
    cutmix: ForClassifiers[NonNegative] = 0.0
    repeats: Count = 1
    balance_classes: ForClassifiers[bool] = False

    def __post_init__(self) -> None:
        if not 0 < self.smallest_crop <= 1:
            raise ValueError("smallest_crop is a share of the image's area, up to 1")
        if self.augment != "crop" and (self.rand_augment or self.erasing):
            raise ValueError("rand_augment and erasing need augment: crop")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    description: str = ""
    model: ModelRecipe
    loss: LossRecipe
    optimization: OptimizationRecipe
    augmentation: AugmentationRecipe

    def __post_init__(self) -> None:
        if self.optimization.batch_size % self.batch_multiple:
            raise ValueError(f"batch_size must be a multiple of {self.batch_multiple}")

    def __str__(self) -> str:
        return f"Recipe({', '.join(f'{k}={v!r}' for k, v in flat_values(self).items())})"

    @property
    def halves(self) -> int:
        """Co-teaching gives each of its two networks one half of a batch."""
        return 2 if self.loss.objective == "co-teaching" else 1

    @property
    def batch_multiple(self) -> int:
        """Mixup and CutMix take images in pairs."""
        return self.halves * (2 if self.augmentation.mixup or self.augmentation.cutmix else 1)

    @property
    def has_branch(self) -> bool:
        return self.loss.jigsaw or self.loss.objective == "pretext"


def read_recipe(name: str | Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """The shipped recipe or the file called `name`, with the fields in `overrides` replaced."""
    path = find_yaml(name, "recipes", "recipe")
    values = _values(path, ())
    parse(Recipe, values, str(path))  # so that a mistake is blamed on the right place
    return changed_recipe(values, overrides or {})


def changed_recipe(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> Recipe:
    """The recipe with those flat `values`, and the fields in `overrides` replaced."""
    return parse(Recipe, _overridden(values, overrides))


def _values(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise RobustvitError(f"{path} is its own base")
    values = read_yaml(path)
    if "base" not in values:
        return values
    base = values.pop("base")
    if not isinstance(base, str):
        raise RobustvitError(f"{path}: base is the name of one recipe")
    beside = path.parent / base
    parent = beside if beside.is_file() else find_yaml(base, "recipes", "recipe")
    return _overridden(_values(parent, (*children, path.resolve())), values)


def _overridden(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    cleared = {name for group in ALTERNATIVES if changes.keys() & group for name in group}
    if "epochs" in cleared:  # a length that is asked for is meant
        cleared.add("min_steps")
    if str(changes.get("optimizer")).lower() == "sgd":
        cleared.add("betas")
    return {key: value for key, value in values.items() if key not in cleared} | dict(changes)
