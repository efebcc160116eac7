"""Open the segmenters and the images that they are to be scored on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from robustvit.config.fields import as_list
from robustvit.config.options import ImageOptions, LabelOptions
from robustvit.config.parsing import parse
from robustvit.data.labels.classes import is_placeholder
from robustvit.data.source import DataSource
from robustvit.data.splits import choose_split, split_fact
from robustvit.errors import RobustvitError, some_of
from robustvit.evaluation.prepare.images import (
    overlap_notes,
    training_data_of,
    without_training_images,
)
from robustvit.models.classifier import Classifier
from robustvit.models.loading import load_checkpoint, tell_apart
from robustvit.segmentation.annotated import AnnotatedImages, open_annotated
from robustvit.utils.devices import private_generators


@dataclass(frozen=True)
class Setup:
    targets: list[Classifier]
    images: AnnotatedImages
    notes: tuple[str, ...]
    # A sentence on the data, and one on each target.
    method: list[str]

    @property
    def names(self) -> list[str]:
        return [target.name for target in self.targets]


def set_up(
    model: str | Path | Sequence[str | Path],
    data: str | Path | None,
    label_base: int | None,
    options: ImageOptions,
    stride: int | None,
) -> Setup:
    with private_generators(options.seed):
        targets = _open_all(as_list(model))
    if stride is not None and not 1 <= stride <= min(t.preprocessing.size[0] for t in targets):
        raise RobustvitError("--stride is from 1 to the window's side, or pixels would be missed")
    available = _choose(data, label_base, options.split, targets)
    images = available.sample(options.limit, options.seed).checked(options.skip_unreadable)
    notes = [*images.notes]
    for target in targets:
        _check_classes(target, images)
        notes += [*overlap_notes(images, target), *target.notes]
    method = [
        f"{t.name}: {t.description}; weights {t.weights_hash()[:12]}; windows of "
        f"{t.preprocessing.size[0]} pixels, stride {stride or t.preprocessing.size[0]}."
        for t in targets
    ]
    return Setup(targets, images, tuple(notes), [images.account, *method])


def _open_all(models: Sequence[str | Path]) -> list[Classifier]:
    opened, targets = [load_checkpoint(model, {}) for model in models], []
    if not opened:
        raise RobustvitError("no model was given")
    for name, checkpoint in opened:
        if not checkpoint.architecture.segmenter:
            raise RobustvitError(f"{name} is a classifier; give it to `segment train` as --init")
        targets.append(checkpoint.restored(Path(name), ema=False).variant(name=name))
    tell_apart(targets, list(map(str, models)))
    return targets


def _choose(
    data: str | Path | None,
    label_base: int | None,
    split: str | None,
    targets: Sequence[Classifier],
) -> AnnotatedImages:
    label_base = parse(LabelOptions, {"label_base": label_base}).label_base
    source = training_data_of(targets) if data is None else DataSource(data)
    splits = open_annotated(source.data, source.label_base if label_base is None else label_base)
    images = splits[choose_split(splits, split, source.data)]
    images = images.knowing(split_fact(images.split, split, len(splits)))
    if split or images.split == "train":
        return images
    return without_training_images(images, source, targets, splits.get("train"))


def _check_classes(target: Classifier, images: AnnotatedImages) -> None:
    ours, theirs = ([name.casefold() for name in c] for c in (target.classes, images.classes))
    is_unnamed = is_placeholder(ours) or is_placeholder(theirs)
    if len(ours) != len(theirs) or not (is_unnamed or ours == theirs):
        raise RobustvitError(
            f"{target.name} has the classes {some_of(target.classes)}, but {images.source} has "
            f"{some_of(images.classes)}"
        )
