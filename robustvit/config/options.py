"""The options of a run, grouped by the part of the program that reads them.

Users give them as flat keywords, which `parse` sorts into these groups.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from robustvit.config.fields import Count, Number, OneOrMore, WholeNumber, as_list
from robustvit.config.parsing import check_keys, flat_fields, parse
from robustvit.config.recipe import Recipe

Precision = Literal["auto", "fp32", "fp16", "bf16"]
TrainingPrecision = Literal["auto", "fp32", "bf16"]
# The options of a model that are given, by name.
ModelSettings = dict[str, Any]


def _split_at_commas(value: Any) -> list[str]:
    parts = (part.strip() for item in as_list(value) for part in str(item).split(","))
    return [part for part in parts if part]


CommaSeparated = Annotated[tuple[str, ...], BeforeValidator(_split_at_commas)]


@dataclass(frozen=True)
class ModelOptions:
    """What a user says about a model that does not describe itself."""

    arch: str | None = None
    weights_key: str | None = None
    ema: bool | None = None
    # The names, or the path of a file that lists them.
    classes: Any = None
    # Of a co-taught pair: the second file, and the number of features that both use.
    peer: Path | None = None
    features: WholeNumber | None = None
    size: OneOrMore[Count] | None = None
    channels: Count | None = None
    crop_pct: Number | None = None
    crop_mode: str | None = None
    interpolation: str | None = None
    mean: OneOrMore[Number] | None = None
    std: OneOrMore[Number] | None = None

    @property
    def settings(self) -> ModelSettings:
        return {k: v for k, v in vars(self).items() if v is not None and v is not False}


@dataclass(frozen=True)
class LabelOptions:
    labels: str | Path | None = None
    label_column: str | None = None
    label_base: Literal[0, 1] | None = None


@dataclass(frozen=True)
class ImageOptions:
    """Which images are scored."""

    split: str | None = None
    limit: Count | None = None
    skip_unreadable: bool = False
    seed: int = 0


@dataclass(frozen=True)
class AttackOptions:
    surrogates: OneOrMore[Any] = ()
    stand_in: Any = None
    only: CommaSeparated = ()
    eps: CommaSeparated = ()
    sigma: Annotated[Number, Field(gt=0)] | None = None


@dataclass(frozen=True)
class ComputeOptions:
    """They change how fast an evaluation runs."""

    device: Any = None
    batch_size: Count | None = None
    precision: Precision = "auto"
    compile: bool | None = None
    cache: bool = True


@dataclass(frozen=True)
class OutputOptions:
    out: Path | None = None
    reuse: Path | None = None
    save_adversarial: Path | None = None
    groups: OneOrMore[str] = ()
    dry_run: bool = False
    progress: bool = False


@dataclass(frozen=True)
class EvaluationOptions:
    """The keywords of `robustvit.evaluate`, whose docstring explains them."""

    model: ModelOptions
    labelling: LabelOptions
    images: ImageOptions
    attacks: AttackOptions
    compute: ComputeOptions
    output: OutputOptions
    restrict_classes: bool = False
    allow_chance: bool = False


@dataclass(frozen=True)
class TrainingOptions:
    """The keywords of `robustvit.train` that are no part of the recipe."""

    seed: int = 0
    device: Any = None
    precision: TrainingPrecision = "auto"
    compile: bool | None = None
    micro_batch: Count | None = None
    workers: WholeNumber | None = None
    tensorboard: Path | None = None
    progress: bool = False
    # Train in this process alone, even under torchrun.
    alone: bool = False


def model_settings(**keywords: Any) -> ModelSettings:
    return parse(ModelOptions, keywords).settings


def split_training_keywords(keywords: dict[str, Any]) -> tuple[TrainingOptions, dict[str, Any]]:
    """The options among `keywords`, and the rest, which must be recipe fields."""
    names = flat_fields(TrainingOptions)
    overrides = {key: value for key, value in keywords.items() if key not in names}
    check_keys(overrides, flat_fields(Recipe), "option")
    return parse(TrainingOptions, {k: keywords[k] for k in keywords.keys() & names}), overrides
