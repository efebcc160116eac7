"""Divide data into what is trained on, what chooses the checkpoint, and what is scored once."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_
from typing import Any, Self

import numpy as np

from robustvit.data.checking import checked, fingerprint, usual_shape
from robustvit.data.copies import MAX_IMAGES_HASHED, KnownImages, repeats
from robustvit.data.image_set import HELD_OUT, Images, ImageSet
from robustvit.data.labels.classes import model_labels
from robustvit.data.source import DataSource
from robustvit.errors import RobustvitError, some_of
from robustvit.utils.files import digest

HELD_OUT_SHARE, MAX_HELD_OUT = 0.1, 5000
BALANCE_SEED = 123


@dataclass(frozen=True)
class TrainingData:
    train: ImageSet
    validation: ImageSet
    test: ImageSet
    source: DataSource
    test_source: DataSource
    # The validation and test images before any were left out. They identify the run.
    as_given: tuple[ImageSet, ...] = ()
    # What the starting weights, and their own ancestors, were trained on.
    inherited: tuple[KnownImages, ...] = ()

    def checked(self, skip_unreadable: bool = False) -> Self:
        """Every image is read once, unless there are too many to train on."""
        is_small = len(self.train) <= MAX_IMAGES_HASHED
        return replace(
            self,
            train=checked(self.train, skip_unreadable, True) if is_small else self.train,
            validation=checked(self.validation, skip_unreadable, True),
            test=checked(self.test, skip_unreadable, True),
        ).without_copies()

    def without_copies(self) -> Self:
        """An image and its copies stay on one side of every split.

        A part that we held out keeps its images, and training loses their copies. A part that
        came with the data loses its copies of training images.
        """
        train, parts = self.train, list[ImageSet]()
        own = [part for part in (self.validation, self.test) if part.split == HELD_OUT]
        for part in (self.test, self.validation):
            if part.split != HELD_OUT:
                is_copy = KnownImages.of(train, *own, *parts).among(part)
                part = part.without(is_copy, f"{part.split} images that another split has too")
            if part.split == HELD_OUT or not len(part):
                train, part = _kept_apart(train, part, KnownImages.of(*parts))
            parts.append(part)
        if not len(train):
            raise RobustvitError(f"{train.source} has too few different images to hold some out")
        as_given = (self.validation, self.test)
        return replace(self, train=train, validation=parts[1], test=parts[0], as_given=as_given)

    def inheriting(self, records: Iterable[dict[str, Any] | None]) -> Self:
        """For a run that starts from checkpoints with these `data` entries."""
        inherited, test = tuple(map(KnownImages.seen_in_training, records)), self.test
        is_seen = reduce(or_, inherited, KnownImages.of()).among(test)
        if test is not self.train and is_seen.all():
            test = test.noting("The starting weights were trained on all the test images.")
        elif test is not self.train:
            test = test.without(is_seen, "test images that the starting weights were trained on")
        return replace(self, test=test, inherited=inherited)

    @property
    def fingerprint(self) -> str:
        train = self.train
        if train.hashes is None:
            train = checked(train.sample(256, 0), skip_unreadable=True)
        parts = (train, *(self.as_given or (self.validation, self.test)))
        return digest(self.train.names, self.train.targets.tolist(), list(map(fingerprint, parts)))

    def record(self) -> dict[str, Any]:
        """What lets a later evaluation find the test images, and avoid the others."""
        record: dict[str, Any] = {
            "source": self.source.record(),
            "test_source": self.test_source.record(),
        }
        if self.test.split == HELD_OUT:
            record["held_out"] = list(self.test.names)
        seen = reduce(or_, self.inherited, KnownImages.of(self.train, self.validation))
        return record | seen.as_record()

    def checked_classes(self) -> tuple[str, ...]:
        classes, name = self.train.classes, self.train.source
        if len(classes) < 2:
            raise RobustvitError(f"{name} has only one class, {classes[0]}")
        spellings = Counter(text.casefold() for text in classes if len(text) > 1)
        duplicates = [text for text in classes if spellings[text.casefold()] > 1]
        if duplicates and not (self.train.numbered or self.train.from_folders):
            raise RobustvitError(f"{name} spells one class in several ways: {some_of(duplicates)}")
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
        return usual_shape(self.train.sample(32, 0))


def _kept_apart(train: ImageSet, part: ImageSet, taken: KnownImages) -> tuple[ImageSet, ImageSet]:
    """Both without copies of the held-out `part`. If that leaves it empty, another is drawn."""
    what = "copies of held-out images"
    while not len(part := part.without(taken.among(part) | repeats(part), what)):
        train, drawn = train.hold_out(HELD_OUT_SHARE, MAX_HELD_OUT)
        part = checked(drawn, with_pixels=True).noting(*part.notes)
    if train.hashes is not None:
        train = train.without(KnownImages.of(part).among(train), what)
    return train, part


def labels_for(images: ImageSet, classes: tuple[str, ...]) -> np.ndarray:
    if not classes:  # the pretext task has none
        return np.zeros(len(images), dtype=np.int64)
    if images.classes == classes:
        return images.targets
    return model_labels(images, classes, "a model of the training split")


def split_for_training(source: DataSource, needs_labels: bool = True) -> TrainingData:
    splits = source.splits()
    if "train" not in splits and splits != ["all"]:
        raise RobustvitError(f"{source.data} has no training split")
    train = source.open("train" if "train" in splits else "all", needs_labels)
    test_source, others = source, list[ImageSet]()
    plain = replace(source, label_column=None)  # a column of noisy labels is for training only
    for split in (split for split in ("test", "val") if split in splits):
        labelled = next((each for each in (source, plain) if each.has_labels(split)), None)
        if labelled is None and (needs_labels or split not in source.reported_splits()):
            train = train.noting(f"The {split} split has no labels, and is passed over.")
            continue
        test_source = test_source if others else labelled or source
        others.append((labelled or source).open(split, needs_labels))
    train, validation, test = with_held_out(train, others, MAX_HELD_OUT)
    return TrainingData(train, validation, test, source, test_source)


def with_held_out(
    train: Images, given: list[Images], max_images: int
) -> tuple[Images, Images, Images]:
    """Training, validation and test images. `given` is what the data has: test first, then val."""
    held = list(given)
    while len(held) < 2:  # a lone `val` is what gets reported, so it must not choose too
        train, part = train.hold_out(HELD_OUT_SHARE, max_images)
        held.append(part)
    return train, held[1], held[0]
