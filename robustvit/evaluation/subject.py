"""Choose the images that targets are scored on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from robustvit.data.decoding import shape_of
from robustvit.data.image_set import ImageSet
from robustvit.data.sources import Source
from robustvit.data.stream import content_hashes
from robustvit.errors import RobustvitError
from robustvit.models.classifier import Classifier
from robustvit.models.loading import Model

# Pictures up to this size are taken to be a plain module's input as they are.
LARGEST_NATIVE_PICTURE = 64


def choose_images(source: Source, split: str | None, targets: Sequence[Classifier]) -> ImageSet:
    """Unless a split is asked for, the images that a target was trained on are left out."""
    if source.data is None:
        stated = {key: value for key, value in vars(source).items() if value is not None}
        source = replace(_own_data(targets), **stated)
    images = source.open(split)
    if images.split == "train":
        return replace(images, notes=(*images.notes, "These are the images of the training split."))
    if split is None and images.split == "all":
        for target in targets:
            images = _unseen(images, source, target)
    return images


def _own_data(targets: Sequence[Classifier]) -> Source:
    records = [(target.training_data or {}).get("test_source") for target in targets]
    known = [record for record in records if record]
    if not known:
        raise RobustvitError(f"{targets[0].name} does not know its data; give --data")
    if any(record["data"] != known[0]["data"] for record in known):
        raise RobustvitError("these targets were trained on different data; give --data")
    return Source(**known[0])


def _unseen(images: ImageSet, source: Source, target: Classifier) -> ImageSet:
    trained_on = target.training_data or {}
    held_out = set(trained_on.get("held_out", ()))
    by_name = np.array([name in held_out for name in images.names])
    ours, theirs = source.record(), trained_on.get("source")
    is_same_place = bool(ours and theirs and ours["data"] == theirs["data"])
    if held_out and is_same_place:
        keep = by_name
    elif "seen" in trained_on:  # by content, which survives moving and renaming
        keep = ~np.isin(content_hashes(images), trained_on["seen"].numpy())
    else:
        keep = by_name if 2 * by_name.sum() > len(held_out) else np.ones_like(by_name)
    if keep.all():
        return images
    if not keep.any():
        raise RobustvitError(
            f"{target.name} was trained on all of {images.source}; --split all scores it anyway"
        )
    note = f"Left out: {len(images) - keep.sum():,} images that {target.name} may have trained on."
    return replace(images.subset(np.flatnonzero(keep)), notes=(*images.notes, note))


def fitted_to_dataset(
    model: Classifier, given: Model, images: ImageSet, description: dict[str, Any]
) -> Classifier:
    """A Dataset of tensors or small pictures has already chosen a plain module's input shape."""
    if not isinstance(given, nn.Module) or isinstance(given, Classifier):
        return model
    first = images.read(0)
    channels, *size = shape_of(first, images.names[0])
    if isinstance(first, bytes) or not (
        isinstance(first, Tensor) or max(size) <= LARGEST_NATIVE_PICTURE
    ):
        return model
    shape = {"channels": channels, "size": size}
    return model.variant({key: value for key, value in shape.items() if key not in description})
