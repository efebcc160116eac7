"""Put a new decoder on a trained ViT, and hand it to the loop."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from robustvit.config.options import LabelOptions, model_settings, split_training_keywords
from robustvit.config.parsing import flat_fields, flat_values, parse
from robustvit.config.recipe import Needs, Recipe
from robustvit.data.checking import content_hash
from robustvit.data.source import DataSource
from robustvit.errors import RobustvitError, some_of
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.classifier import Classifier
from robustvit.models.weights import load_weights
from robustvit.segmentation.annotated import AnnotatedImages, open_annotated
from robustvit.segmentation.crops import Crops
from robustvit.segmentation.objective import Segmentation
from robustvit.training.fit import TrainingRun, TrainingSetup, fit
from robustvit.training.initial_model import InitialModel, check_patches_fit
from robustvit.training.pretrained import open_pretrained, pretrained_name, with_resized_positions
from robustvit.training.recipe_choice import open_recipe
from robustvit.training.splits import TrainingData, with_held_out
from robustvit.utils.files import digest

log = logging.getLogger(__name__)
# Less than a classifier holds out, because each image is scored whole after every epoch.
MAX_HELD_OUT = 400
MAX_OVERFITTED = 8


@dataclass(frozen=True)
class SegmentationData(TrainingData):
    train: AnnotatedImages
    validation: AnnotatedImages
    test: AnnotatedImages
    as_given: tuple[AnnotatedImages, ...] = ()

    @property
    def fingerprint(self) -> str:
        parts = (self.train, *(self.as_given or (self.validation, self.test)))
        files = (images.annotations[name] for images in parts for name in images.names)
        annotations = [content_hash(path.read_bytes()) for path in files]
        return digest(super().fingerprint, annotations, self.train.classes)


def train_segmenter(
    data: str | Path,
    *,
    init: str | Path | None = None,
    recipe: str | Path = "segmenter",
    out: str | Path = "segmenter.pt",
    label_base: int | None = None,
    overfit: bool = False,
    skip_unreadable: bool = False,
    **keywords: Any,
) -> Checkpoint:
    """Train Segmenter, or go on with the run in `out`, and return the finished checkpoint.

    Args:
        data: A folder in ADE20K's layout.
        init: The encoder: a ViT's checkpoint or name. By default, pretrained DeiT-S.
        label_base: The number of the first class in the annotations, 0 or 1.
        overfit: Train and score on the same 8 images, to check a set-up.
        recipe, out, skip_unreadable, keywords: As for `train`.
    """
    options, overrides = split_training_keywords(keywords)
    chosen = open_recipe(recipe, overrides)
    _refuse_ignored(chosen, recipe, bool(init))
    label_base = parse(LabelOptions, {"label_base": label_base}).label_base
    splits = _divided(
        DataSource(data, label_base=label_base, named=False), overfit, skip_unreadable
    )

    def set_up() -> TrainingSetup:
        given = init or pretrained_name(chosen.model.arch)
        pretrained = open_pretrained(given, model_settings(arch=overrides.get("arch")))
        initial = _start(pretrained, str(given), chosen, splits.train.classes)
        crops = Crops(splits.train, initial.model.preprocessing, chosen, options.seed)
        known = splits.inheriting(initial.ancestry)
        return TrainingSetup(
            recipe, initial, Segmentation(initial, chosen), known, lambda: crops, True
        )

    checkpoint = fit(TrainingRun(set_up, Path(out), options))
    if overfit:
        log.info("Those are its training images: this checks the code, and is no benchmark.")
    return checkpoint


def _refuse_ignored(recipe: Recipe, name: object, has_init: bool) -> None:
    if recipe.loss.objective != "segmentation":
        raise RobustvitError(f"{name} is no segmentation recipe; give yours `base: segmenter`")
    if not (has_init or recipe.model.pretrained):
        raise RobustvitError("Segmenter starts from a trained ViT; give --init")
    values, defaults = flat_values(recipe), flat_fields(Recipe)
    changed = [key for key in Needs.CLASSIFIER.fields if values[key] != defaults[key].default]
    if recipe.augmentation.augment == "shift":
        changed.append("augment: shift")
    if changed:
        raise RobustvitError(f"{some_of(changed)} would have no effect on segmentation")


def _divided(source: DataSource, overfit: bool, skip_unreadable: bool) -> SegmentationData:
    splits = open_annotated(source.data, source.label_base)
    train = splits.get("train") or splits.get("all")
    if overfit:
        sample = (train or next(iter(splits.values()))).sample(MAX_OVERFITTED, 0)
        train = sample.checked(skip_unreadable)
        return SegmentationData(train, train, train, source, source)
    if train is None:
        raise RobustvitError(f"{source.data} has no training split")
    held = [splits[name] for name in ("test", "val") if name in splits]
    parts = with_held_out(train, held, MAX_HELD_OUT)
    train, validation, test = (images.checked(skip_unreadable) for images in parts)
    return SegmentationData(train, validation, test, source, source).without_copies()


def _start(
    pretrained: Checkpoint, name: str, recipe: Recipe, classes: tuple[str, ...]
) -> InitialModel:
    if pretrained.architecture.family != "vit":
        raise RobustvitError(
            f"Segmenter needs a ViT or DeiT, and {name} is {pretrained.architecture.name}"
        )
    window = recipe.model.input_size or min(pretrained.preprocessing.size)
    shape = pretrained.preprocessing.updated(
        {"size": window, "crop_pct": 1, "interpolation": "bilinear"}
    )
    options = pretrained.architecture.options | {
        "num_classes": len(classes),
        "img_size": shape.size,
    }
    options["drop_path_rate"] = recipe.model.drop_path
    architecture = replace(pretrained.architecture, options=options, segmenter=True)
    network = architecture.build()
    check_patches_fit(network.encoder, shape)
    weights = {
        k: v for k, v in pretrained.model.items() if not k.startswith(("head.", "head_dist."))
    }
    weights = with_resized_positions(weights, network.encoder, pretrained, "bilinear")
    load_weights(network.encoder, weights, name)
    return InitialModel(
        Classifier(network, shape, classes), architecture, [None], (pretrained.data,)
    )
