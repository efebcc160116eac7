"""Divide data into what is trained on, what chooses the checkpoint, and what is scored once."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from robustvit.data.decoding import decode
from robustvit.data.image_set import ImageSet
from robustvit.data.parquet import MissingColumn
from robustvit.data.sources import Source
from robustvit.data.stream import fingerprint
from robustvit.errors import RobustvitError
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
    record: dict[str, Any]

    def fingerprint(self) -> str:
        checked = (
            self.train if len(self.train) <= MOST_IMAGES_CHECKED else self.train.sample(256, 0)
        )
        contents = [fingerprint(images) for images in (checked, self.validation, self.test)]
        return digest(self.train.names, self.train.targets.tolist(), contents)

    def balanced(self) -> "TrainingData":
        """Each class cut to the size of the smallest."""
        targets, random = self.train.targets, np.random.default_rng(BALANCE_SEED)
        members = [np.flatnonzero(targets == label) for label in np.unique(targets)]
        smallest = min(map(len, members))
        kept = np.concatenate([random.choice(rows, smallest, replace=False) for rows in members])
        return replace(self, train=self.train.subset(kept))

    def typical_shape(self) -> tuple[int, int, int]:
        """Channels, height and width of the commonest kind of image."""
        sample, shapes = self.train.sample(32, 0), Counter[tuple[int, ...]]()
        for index, name in enumerate(sample.names):
            raw = sample.read(index)
            if isinstance(raw, Tensor):
                shapes[tuple(raw.shape)] += 1
            else:
                picture = decode(raw, name)
                shapes[len(picture.getbands()), picture.height, picture.width] += 1
        _, height, width = shapes.most_common(1)[0][0]
        return max(shape[0] for shape in shapes), height, width


def split_for_training(source: Source) -> TrainingData:
    splits = source.splits()
    if not splits.keys() & {"train", "all"}:
        raise RobustvitError(f"{source.data} has no training split")
    train = source.open("train" if "train" in splits else "all")
    record: dict[str, Any] = {"source": source.record(), "test_source": source.record()}

    def scored(split: str) -> ImageSet:
        try:
            return source.open(split)
        except MissingColumn:  # a column of noisy labels exists for training images only
            plain = replace(source, label_column=None)
            record["test_source"] = plain.record()
            return plain.open(split)

    others = [scored(split) for split in ("test", "val") if split in splits]
    if not others:
        train, test = train.hold_out(HELD_OUT_SHARE, MOST_HELD_OUT)
        record |= {"held_out": list(test.names), "held_out_hash": fingerprint(test)}
        others.append(test)
    if len(others) == 1:  # a lone `val` is what gets reported, so it must not choose too
        train, validation = train.hold_out(HELD_OUT_SHARE, MOST_HELD_OUT)
        others.append(validation)
    return TrainingData(train, others[1], others[0], record)
