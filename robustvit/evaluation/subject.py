"""Choose the images that targets are scored on."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from robustvit.data.checking import content_hashes
from robustvit.data.decoding import shape_of
from robustvit.data.image_set import Images, ImageSet
from robustvit.data.preprocessing import LARGEST_SMALL_IMAGE
from robustvit.data.sources import Source
from robustvit.errors import RobustvitError
from robustvit.models.classifier import Classifier
from robustvit.models.description import parse_model
from robustvit.models.loading import Model


def choose_images(
    source: Source, split: str | None, targets: Sequence[Classifier], needs_labels: bool = True
) -> ImageSet:
    """Unless a split is asked for, the images that a target was trained on are left out."""
    if source.data is None:
        stated = {key: value for key, value in asdict(source).items() if value is not None}
        source = replace(own_data(targets), **stated)
    images = source.open(split, needs_labels)
    if images.split == "train":
        return images.noting("These are the images of the training split.")
    return unseen(images, source, targets) if split is None else images


def own_data(targets: Sequence[Classifier]) -> Source:
    records = [(target.training_data or {}).get("test_source") for target in targets]
    known = [record for record in records if record]
    if not known:
        raise RobustvitError(f"{targets[0].name} does not know its data; give --data")
    if any(record["data"] != known[0]["data"] for record in known):
        raise RobustvitError("these targets were trained on different data; give --data")
    return Source(**known[0])


def unseen(images: Images, source: Source, targets: Sequence[Classifier]) -> Images:
    hashes = cache(partial(content_hashes, images))
    keep, notes = np.ones(len(images), dtype=bool), []
    for target in targets:
        trained_on = target.training_data or {}
        held_out = set(trained_on.get("held_out", ()) if images.split == "all" else ())
        by_name = np.array([name in held_out for name in images.names])
        ours, theirs = source.record(), trained_on.get("source")
        if held_out and ours and theirs and ours["data"] == theirs["data"]:
            is_new = by_name
        elif "seen" in trained_on:  # by content, which survives moving and renaming
            is_new = ~np.isin(hashes(), trained_on["seen"].numpy())
        else:
            is_new = by_name if 2 * by_name.sum() > len(held_out) else np.ones_like(by_name)
        if count := int((keep & ~is_new).sum()):
            notes.append(f"Left out: {count:,} images that {target.name} may have trained on.")
        keep &= is_new
        if not keep.any():
            raise RobustvitError(
                f"{target.name} was trained on all these images of {images.source}; "
                f"--split {images.split} scores them anyway"
            )
    return images if keep.all() else images.subset(np.flatnonzero(keep)).noting(*notes)


def overlap_notes(images: ImageSet, target: Classifier) -> list[str]:
    seen = (target.training_data or {}).get("seen")
    count = 0 if seen is None else int(np.isin(content_hashes(images), seen.numpy()).sum())
    note = (
        f"{target.name} was trained or chosen on {count:,} of these images; this is no benchmark."
    )
    return [note] * bool(count)


def cropped(model: Classifier, given: Model, crop: dict[str, Any]) -> Classifier:
    """What was typed after one model's `::` outranks what holds for all."""
    own = parse_model(given)[2]
    return model.variant({key: value for key, value in crop.items() if key not in own})


def fitted_to_dataset(
    model: Classifier, given: Model, images: ImageSet, description: dict[str, Any]
) -> Classifier:
    """A Dataset of tensors or small pictures has already chosen a plain module's input shape."""
    if not isinstance(given, nn.Module) or isinstance(given, Classifier):
        return model
    first = images.read(0)
    channels, *size = shape_of(first, images.names[0])
    if isinstance(first, bytes) or not (
        isinstance(first, Tensor) or max(size) <= LARGEST_SMALL_IMAGE
    ):
        return model
    shape = {"channels": channels, "size": size}
    return model.variant({key: value for key, value in shape.items() if key not in description})
