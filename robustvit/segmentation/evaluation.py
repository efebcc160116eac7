"""Score several segmenters on the same images (the paper's Table 9)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from robustvit.backends.choice import choose_device
from robustvit.config.fields import as_list
from robustvit.config.options import LabelOptions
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
from robustvit.reporting.sheet import check_count
from robustvit.segmentation.annotated import AnnotatedImages, open_annotated
from robustvit.segmentation.metrics import pixel_counts
from robustvit.segmentation.overlays import draw_overlays
from robustvit.segmentation.scores import Scores
from robustvit.segmentation.windows import predict
from robustvit.utils.devices import measuring_on, private_generators
from robustvit.utils.files import as_folder_name, atomic_write, digest
from robustvit.utils.progress import progress_bar


def evaluate_segmenters(
    model: str | Path | Sequence[str | Path],
    data: str | Path | None = None,
    *,
    out: str | Path = "reports/segmentation",
    label_base: int | None = None,
    split: str | None = None,
    limit: int | None = None,
    stride: int | None = None,
    show: int = 6,
    save_predictions: bool = False,
    skip_unreadable: bool = False,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: bool = False,
) -> Scores:
    """Score segmenters, and write segmentation.md and .csv, classes.csv and overlays.png.

    Args:
        model: A checkpoint from `train_segmenter`, or a list of them.
        data: A folder in ADE20K's layout. By default, the checkpoint's own.
        out: The folder for the files.
        label_base: The number of the first class in the annotations, 0 or 1.
        stride: The pixels from one window to the next. By default, a whole window.
        show: How many images overlays.png has.
        save_predictions: Also save each image's classes, numbered as in the annotations.
        split, limit, skip_unreadable, seed, device, progress: As for `evaluate`.
    """
    check_count(show, "--show")
    where, out = choose_device(device), Path(out)
    with private_generators(seed):
        targets = _open_all(as_list(model))
    if stride is not None and not 1 <= stride <= min(t.preprocessing.size[0] for t in targets):
        raise RobustvitError("--stride is from 1 to the window's side, or pixels would be missed")
    images = _choose(data, label_base, split, targets).sample(limit, seed).checked(skip_unreadable)
    notes = [*images.notes]
    for target in targets:
        _check_classes(target, images)
        notes += [*overlap_notes(images, target), *target.notes]
    out.mkdir(parents=True, exist_ok=True)  # a read-only place must not wait for the end

    counts = np.zeros((len(targets), len(images), 3, len(images.classes)), dtype=np.int64)
    shown: dict[int, list[np.ndarray]] = {at: [] for at in images.spread_order(seed)[:show]}
    with progress_bar(len(targets) * len(images), progress) as advance, measuring_on(where):
        for number, target in enumerate(targets):
            target.eval().to(where)
            folder = _predictions_folder(out, target, stride) if save_predictions else None
            for at, name in enumerate(images.names):
                picture, truth = images.example(at)
                predicted = predict(target, picture, stride)
                counts[number, at] = pixel_counts(predicted, truth, len(images.classes))
                if at in shown:
                    shown[at].append(predicted)
                if folder:
                    path = folder / Path(name).with_suffix(".png")
                    with atomic_write(path) as stream:  # numbered as the annotations are
                        Image.fromarray(predicted + (images.label_base or 0)).save(stream, "PNG")
                advance(1, target.name)
            target.cpu()
    if not counts.any():
        raise RobustvitError(f"every pixel of {images.source} is unlabelled")

    names = [target.name for target in targets]
    method = [
        f"{t.name}: {t.description}; weights {t.weights_hash()[:12]}; windows of "
        f"{t.preprocessing.size[0]} pixels, stride {stride or t.preprocessing.size[0]}."
        for t in targets
    ]
    scores = Scores(names, images.title, images.classes, counts, tuple(notes))
    draw_overlays(out / "overlays.png", images, names, shown)
    scores.write(out, [images.account, *method], images.label_base or 0)
    return scores


def _predictions_folder(out: Path, target: Classifier, stride: int | None) -> Path:
    """With a hash in its name, so that a later run into `out` never mixes two models."""
    mark = digest(target.weights_hash(), stride)[:8]
    return out / "predictions" / f"{as_folder_name(target.name)}-{mark}"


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
