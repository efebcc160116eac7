"""Divide data into what is trained on, what chooses the checkpoint, and what is scored once."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from robustvit.data.checking import checked, content_hashes, fingerprint
from robustvit.data.decoding import shape_of
from robustvit.data.image_set import Images, ImageSet, Unlabelled
from robustvit.data.label_spaces import model_labels
from robustvit.data.sources import Source
from robustvit.errors import RobustvitError, some_of
from robustvit.files import digest

HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 5000
BALANCE_SEED = 123
# Larger training sets are not read through before training starts.
MOST_IMAGES_CHECKED = 100_000


@dataclass(frozen=True)
class TrainingData:
    train: ImageSet
    validation: ImageSet
    test: ImageSet
    source: Source
    test_source: Source

    def checked(self, skip_unreadable: bool = False) -> Self:
        """Every image is read once, unless there are too many to train on."""
        is_small = len(self.train) <= MOST_IMAGES_CHECKED
        return replace(
            self,
            train=checked(self.train, skip_unreadable) if is_small else self.train,
            validation=checked(self.validation, skip_unreadable),
            test=checked(self.test, skip_unreadable),
        )

    @property
    def fingerprint(self) -> str:
        train = self.train
        if len(train) > MOST_IMAGES_CHECKED:
            train = checked(train.sample(256, 0), skip_unreadable=True)
        contents = [fingerprint(images) for images in (train, self.validation, self.test)]
        return digest(self.train.names, self.train.targets.tolist(), contents)

    def record(self) -> dict[str, Any]:
        """What lets a later evaluation find the test images, and avoid the others."""
        record: dict[str, Any] = {
            "source": self.source.record(),
            "test_source": self.test_source.record(),
        }
        if self.test.split == "held-out":
            record["held_out"] = list(self.test.names)
        if len(self.train) <= MOST_IMAGES_CHECKED:
            train, validation, test = map(content_hashes, (self.train, self.validation, self.test))
            seen = np.concatenate([train, validation])
            # An image that is in the test split too stays there, so that n is the published one.
            record["seen"] = torch.from_numpy(np.setdiff1d(seen, test))
        return record

    def checked_classes(self) -> tuple[str, ...]:
        classes, name = self.train.classes, self.train.source
        if len(classes) < 2:
            raise RobustvitError(f"{name} has only one class, {classes[0]}")
        spellings = Counter(text.casefold() for text in classes if len(text) > 1)
        twins = [text for text in classes if spellings[text.casefold()] > 1]
        if twins and not (self.train.numbered or self.train.from_folders):
            raise RobustvitError(f"{name} spells one class in several ways: {some_of(twins)}")
        for images in (self.validation, self.test):  # an unknown class must not wait for the end
            labels_for(images, classes)
        return classes

    def balanced(self) -> "TrainingData":
        """Each class cut to the size of the smallest."""
        targets, random = self.train.targets, np.random.default_rng(BALANCE_SEED)
        members = [np.flatnonzero(targets == label) for label in np.unique(targets)]
        smallest = min(map(len, members))
        kept = np.concatenate([random.choice(rows, smallest, replace=False) for rows in members])
        return replace(self, train=self.train.subset(kept))

    @cached_property
    def typical_shape(self) -> tuple[int, ...]:
        """Channels, height and width of the commonest kind of image."""
        sample = self.train.sample(32, 0)
        shapes = Counter(shape_of(sample.read(at), name) for at, name in enumerate(sample.names))
        return max(shape[0] for shape in shapes), *shapes.most_common(1)[0][0][1:]


def labels_for(images: ImageSet, classes: tuple[str, ...]) -> np.ndarray:
    if not classes:  # the pretext task has none
        return np.zeros(len(images), dtype=np.int64)
    if images.classes == classes:
        return images.targets
    return model_labels(images, classes, "a model of the training split")


def split_for_training(source: Source, needs_labels: bool = True) -> TrainingData:
    splits = source.splits()
    if "train" not in splits and list(splits) != ["all"]:
        raise RobustvitError(f"{source.data} has no training split")
    train = source.open("train" if "train" in splits else "all", needs_labels)
    test_source, held = source, [split for split in ("test", "val") if split in splits]
    others = []
    for split in held:
        try:
            others.append(source.open(split, needs_labels))
        except Unlabelled:  # a column of noisy labels exists for training images only
            plain = replace(source, label_column=None)
            others.append(plain.open(split, needs_labels))
            test_source = plain if split == held[0] else test_source
    train, validation, test = with_held_out(train, others, MOST_HELD_OUT)
    return TrainingData(train, validation, test, source, test_source)


def with_held_out(train: Images, given: list[Images], most: int) -> tuple[Images, Images, Images]:
    """Training, validation and test images. `given` is what the data has: test first, then val."""
    held = list(given)
    while len(held) < 2:  # a lone `val` is what gets reported, so it must not choose too
        train, part = train.hold_out(HELD_OUT_SHARE, most)
        held.append(part)
    return train, held[1], held[0]
