"""Everything that decides a trained model, apart from its data and seed."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from robustvit.data.preprocessing import Preprocessing
from robustvit.errors import RobustvitError
from robustvit.settings import PixelDistance, build, find_yaml, read_yaml

# Each group says one thing in several units, so setting one clears the others.
ALTERNATIVES = (("epochs", "steps"), ("warmup_share", "warmup_epochs", "warmup_steps"))
FRACTIONS = (
    "mask_ratio",
    "drop_path",
    "smoothing",
    "erasing",
    "forget_rate",
    "ema_decay",
    "warmup_share",
)
COUNTS = (
    *(
        "epochs",
        "steps",
        "batch_size",
        "repeats",
        "validate_every",
        "adversarial_steps",
        "rate_batch",
    ),
    *("input_size", "grid", "embed_dim", "depth", "num_heads"),
)


@dataclass(frozen=True)
class Recipe:
    """docs/recipes.md explains each field."""

    description: str = ""

    arch: str = "deit-small"
    pretrained: bool = False
    input_size: int | None = None
    crop_pct: float | None = None
    grid: int | None = None
    embed_dim: int | None = None
    depth: int | None = None
    num_heads: int | None = None
    mlp_ratio: float | None = None
    positions: Literal["learned", "sincos"] = "learned"
    weight_init: Literal["timm", "xavier"] = "timm"
    drop_path: float = 0.0

    objective: Literal["supervised", "pretext", "co-teaching", "segmentation"] = "supervised"
    jigsaw: bool = False
    eta: float = 0.1
    mask_ratio: float = 0.5
    jigsaw_positions: bool = False
    adversarial: PixelDistance | None = None
    adversarial_steps: int = 3
    forget_rate: float = 0.2
    smoothing: float = 0.1

    epochs: int | None = None
    steps: int | None = None
    batch_size: int = 128
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: float = 1e-3
    rate_batch: int | None = None
    scale_all_rates: bool = False
    head_rate_factor: float = 1.0
    warmup_rate: float = 1e-6
    final_rate: float = 1e-6
    warmup_share: float | None = None
    warmup_epochs: int | None = None
    warmup_steps: int | None = None
    rate_curve: Literal["cosine", "polynomial"] = "cosine"
    schedule: Literal["step", "epoch"] = "step"
    betas: tuple[float, ...] = (0.9, 0.999)
    weight_decay: float = 0.05
    decay_everything: bool = False
    clip_gradient: float | None = None
    ema_decay: float | None = None
    mixed_precision: bool = True
    validate_every: int | None = None

    augment: Literal["crop", "shift", "none"] = "crop"
    smallest_crop: float = 0.08
    flip: bool = True
    rand_augment: str | None = None
    erasing: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0
    repeats: int = 1
    balance_classes: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int | float) and value < (least := int(name in COUNTS)):
                raise ValueError(f"{name} must be {least} or more")
            if name in FRACTIONS and value is not None and value >= 1:
                raise ValueError(f"{name} must be below 1")
        for group in ALTERNATIVES:
            if sum(getattr(self, name) is not None for name in group) > 1:
                raise ValueError(f"give only one of {', '.join(group)}")
        if self.epochs is None and self.steps is None:
            raise ValueError("give epochs or steps")
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError("betas are two numbers from 0 to below 1")
        if self.crop_pct is not None:
            Preprocessing(crop_pct=self.crop_pct)
        if self.optimizer == "sgd" and self.betas != Recipe.betas:
            raise ValueError("betas would have no effect on sgd")
        if not 0 < self.smallest_crop <= 1:
            raise ValueError("smallest_crop is a share of the image's area, up to 1")
        if self.batch_size % self.batch_multiple:
            raise ValueError(f"batch_size must be a multiple of {self.batch_multiple}")
        if self.augment != "crop" and (self.rand_augment or self.erasing):
            raise ValueError("rand_augment and erasing need augment: crop")
        if self.adversarial and self.objective != "supervised":
            raise ValueError(f"adversarial training does not combine with {self.objective}")

    @property
    def halves(self) -> int:
        return 2 if self.objective == "co-teaching" else 1

    @property
    def batch_multiple(self) -> int:
        """Images are mixed in pairs."""
        return self.halves * (2 if self.mixup or self.cutmix else 1)

    @property
    def has_branch(self) -> bool:
        return self.jigsaw or self.objective == "pretext"


def read_recipe(name: str | Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    path = find_yaml(name, "recipes", "recipe")
    values = _values(path, ())
    build(Recipe, values, str(path))  # so that a mistake is blamed on the right place
    return build(Recipe, _overridden(values, overrides or {}), "option")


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
    return {key: value for key, value in values.items() if key not in cleared} | dict(changes)
