"""Data sets that are known by name."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from torchvision import datasets

from robustvit.data.arrays import images_from_arrays
from robustvit.data.detect import Folder
from robustvit.data.image_files import list_images
from robustvit.data.image_set import ImageSet, Splits
from robustvit.data.readers.base import READERS, DataSpec, Reader
from robustvit.data.readers.folders import read_folder
from robustvit.errors import RobustvitError, first_line
from robustvit.utils.files import cache_folder

NAMED_SETS = ("digits", "cifar10", "cifar100", "imagenette")


@READERS.register
class NamedData(Reader):
    name, priority = "named", 3

    def __init__(self, spec: DataSpec) -> None:
        super().__init__(spec)
        self.recipe = "digits" if spec.data == "digits" else None

    @classmethod
    def claims(cls, spec: DataSpec) -> bool:
        could_be = isinstance(spec.data, str) and spec.data in NAMED_SETS
        return could_be and (bool(spec.named) or not Path(spec.data).exists())

    def splits(self) -> Splits:
        return {split: partial(_open, self.spec.data, split) for split in ("train", "test")}

    def training_images(self, splits: Splits) -> None:
        """The published splits are taken as they are."""


def _open(name: str, split: str) -> ImageSet:
    """`split` is train or test."""
    if name == "digits":
        return _digits(split)
    root = cache_folder() / "data"
    try:
        if name == "imagenette":
            folder = "train" if split == "train" else "val"
            datasets.Imagenette(root, folder, download=not (root / "imagenette2").exists())
            root /= "imagenette2"
            names, _ = list_images(root / folder, root)
            images = read_folder(Folder(root / folder, root, folder, names))[folder]()
            return replace(images, source=name)
        kind = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
        cifar = kind(root, train=split == "train", download=True)
    except (OSError, RuntimeError) as error:
        problem = f"cannot download {name} into {root} ({first_line(error)})"
        raise RobustvitError(f"{problem}; point --data at a local copy") from error
    return images_from_arrays(name, cifar.data, cifar.targets, split, tuple(cifar.classes))


def _digits(split: str) -> ImageSet:
    from sklearn.datasets import load_digits  # slow to import, and rarely needed

    digits = load_digits()
    pixels = (digits.images * 255 / 16).round().astype(np.uint8)
    everything = images_from_arrays("digits", pixels, digits.target, "digits", tuple("0123456789"))
    train, test = everything.hold_out(0.2, max_images=len(everything))
    return replace(train if split == "train" else test, split=split)
