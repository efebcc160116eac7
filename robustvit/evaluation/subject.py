"""Choose the images that targets are scored on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from robustvit.data.image_set import ImageSet
from robustvit.data.sources import Source
from robustvit.data.stream import fingerprint
from robustvit.errors import RobustvitError
from robustvit.models.classifier import Classifier
from robustvit.models.loading import Model


def choose_images(source: Source, split: str | None, targets: Sequence[Classifier]) -> ImageSet:
    """Unless a split is asked for, never the images that a target was trained on."""
    if source.data is None:
        source = _own_data(targets)
    images = source.open(split)
    if split is not None:
        return images
    for target in targets:
        trained_on = target.training_data or {}
        if held_out := _held_out(images, source, trained_on):
            note = f"{target.name} was trained on this data, so only its held-out images are used."
            images = replace(held_out, split="held-out", notes=(*images.notes, note))
    if images.split == "train":
        return replace(images, notes=(*images.notes, "This data has only a training split."))
    return images


def _own_data(targets: Sequence[Classifier]) -> Source:
    records = [(target.training_data or {}).get("test_source") for target in targets]
    known = [record for record in records if record]
    if not known:
        raise RobustvitError(f"{targets[0].name} does not know its data; give --data")
    if any(record["data"] != known[0]["data"] for record in known):
        raise RobustvitError("these targets were trained on different data; give --data")
    return Source(**known[0])


def _held_out(images: ImageSet, source: Source, trained_on: dict[str, Any]) -> ImageSet | None:
    if not trained_on.get("held_out"):
        return None
    names = set(trained_on["held_out"])
    subset = images.subset(index for index, name in enumerate(images.names) if name in names)
    ours, theirs = source.record(), trained_on["test_source"]
    if ours and theirs and ours["data"] == theirs["data"]:
        if not len(subset):
            raise RobustvitError(f"the images held out from training are gone from {images.source}")
        return subset
    # The same images may have moved.
    is_same = len(subset) == len(names) and fingerprint(subset) == trained_on["held_out_hash"]
    return subset if is_same else None


def fitted_to_tensors(
    model: Classifier, given: Model, images: ImageSet, description: dict[str, Any]
) -> Classifier:
    """A Dataset that yields tensors has already chosen the input shape of a plain module."""
    is_plain = isinstance(given, nn.Module) and not isinstance(given, Classifier)
    if not is_plain or not isinstance(first := images.read(0), Tensor):
        return model
    shape = {"channels": first.shape[0], "size": tuple(first.shape[1:])}
    return model.variant(
        {key: value for key, value in shape.items() if description.get(key) is None}
    )
