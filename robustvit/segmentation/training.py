"""Put a new decoder on a trained ViT, and hand it to the loop."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from robustvit.data.checking import content_hash
from robustvit.data.sources import Source
from robustvit.errors import RobustvitError, some_of
from robustvit.files import digest
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.classifier import Classifier, adjusted
from robustvit.models.description import describe
from robustvit.models.weights import load_weights
from robustvit.segmentation.annotated import AnnotatedImages, open_annotated
from robustvit.segmentation.crops import Crops
from robustvit.segmentation.objective import Segmentation
from robustvit.training.donors import open_donor, pretrained_name, with_resized_positions
from robustvit.training.fitting import Plan, fit, split_settings
from robustvit.training.networks import Start, check_patches_fit
from robustvit.training.recipe import Recipe, read_recipe
from robustvit.training.splits import TrainingData, with_held_out

log = logging.getLogger(__name__)
# Less than a classifier holds out, because each image is scored whole after every epoch.
MOST_HELD_OUT = 400
MOST_OVERFITTED = 8
FOR_CLASSIFIERS = (
    *("crop_pct", "grid", "embed_dim", "depth", "num_heads", "mlp_ratio", "positions"),
    *("weight_init", "jigsaw", "eta", "mask_ratio", "jigsaw_positions", "adversarial_steps"),
    *("forget_rate", "ema_decay", "smallest_crop", "rand_augment", "erasing", "mixup", "cutmix"),
    "balance_classes",
)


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
    seed: int = 0,
    **settings: Any,
) -> Checkpoint:
    """Train Segmenter on `init`, or go on with the run in `out`. Keywords are as for `train`."""
    options, overrides = split_settings(settings)
    chosen = read_recipe(recipe, overrides)
    _refuse_ignored(chosen, recipe, bool(init))
    splits = _divided(Source(data, label_base=label_base, named=False), overfit, skip_unreadable)

    def plan() -> Plan:
        given = init or pretrained_name(chosen.arch)
        donor = open_donor(given, describe({"arch": overrides.get("arch")}))
        start = _start(donor, str(given), chosen, splits.train.classes)
        crops = Crops(splits.train, start.model.preprocessing, chosen, seed)
        known = splits.inheriting(start.ancestry)
        return Plan(recipe, start, Segmentation(start, chosen), known, lambda: crops, True)

    checkpoint = fit(plan, Path(out), seed, **options)
    if overfit:
        log.info("Those are its training images: this checks the code, and is no benchmark.")
    return checkpoint


def _refuse_ignored(recipe: Recipe, name: object, has_init: bool) -> None:
    if recipe.objective != "segmentation":
        raise RobustvitError(f"{name} is no segmentation recipe; give yours `base: segmenter`")
    if not (has_init or recipe.pretrained):
        raise RobustvitError("Segmenter starts from a trained ViT; give --init")
    changed = [key for key in FOR_CLASSIFIERS if getattr(recipe, key) != getattr(Recipe, key)]
    if changed := changed + ["augment: shift"] * (recipe.augment == "shift"):
        raise RobustvitError(f"{some_of(changed)} would have no effect on segmentation")


def _divided(source: Source, overfit: bool, skip_unreadable: bool) -> SegmentationData:
    splits = open_annotated(source.data, source.label_base)
    train = splits.get("train") or splits.get("all")
    if overfit:
        train = (
            (train or next(iter(splits.values())))
            .sample(MOST_OVERFITTED, 0)
            .checked(skip_unreadable)
        )
        return SegmentationData(train, train, train, source, source)
    if train is None:
        raise RobustvitError(f"{source.data} has no training split")
    held = [splits[name] for name in ("test", "val") if name in splits]
    parts = with_held_out(train, held, MOST_HELD_OUT)
    train, validation, test = (images.checked(skip_unreadable) for images in parts)
    return SegmentationData(train, validation, test, source, source).without_copies()


def _start(donor: Checkpoint, name: str, recipe: Recipe, classes: tuple[str, ...]) -> Start:
    if donor.architecture.family != "vit":
        raise RobustvitError(
            f"Segmenter needs a ViT or DeiT, and {name} is {donor.architecture.name}"
        )
    window = recipe.input_size or min(donor.preprocessing.size)
    shape = adjusted(
        donor.preprocessing, {"size": window, "crop_pct": 1, "interpolation": "bilinear"}
    )
    options = {
        "num_classes": len(classes),
        "img_size": shape.size,
        "drop_path_rate": recipe.drop_path,
    }
    architecture = replace(
        donor.architecture, options=donor.architecture.options | options, segmenter=True
    )
    network = architecture.build()
    check_patches_fit(network.encoder, shape)
    weights = {k: v for k, v in donor.model.items() if not k.startswith(("head.", "head_dist."))}
    weights = with_resized_positions(weights, network.encoder, donor, "bilinear")
    load_weights(network.encoder, weights, name)
    return Start(Classifier(network, shape, classes), architecture, [None], (donor.data,))
