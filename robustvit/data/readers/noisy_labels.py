"""The noisy-label data sets, in the layouts in which they were published."""

import re
from abc import abstractmethod
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from robustvit.data.image_files import labelled_files, list_images
from robustvit.data.image_set import ImageSet, Splits
from robustvit.data.labels.label_file import lines_of
from robustvit.data.readers.base import READERS, DataSpec, Reader
from robustvit.data.readers.folders import Folders
from robustvit.errors import RobustvitError
from robustvit.utils.facts import Fact

ANIMAL_NAME = re.compile(r"(\d+)_img")


class PublishedLayout(Reader):
    """Its name is also that of its recipe."""

    @staticmethod
    @abstractmethod
    def find(root: Path) -> Splits | None:
        """The splits, if `root` has this layout."""

    def __init__(self, spec: DataSpec) -> None:
        super().__init__(spec)
        self.recipe = self.name

    @classmethod
    def claims(cls, spec: DataSpec) -> bool:
        return bool(spec.path and not spec.labels and spec.path.is_dir() and cls.find(spec.path))

    def splits(self) -> Splits:
        fact, found = Fact(f"{self.name} as published", "read"), self.find(self.path) or {}
        return {split: partial(lambda s: found[s]().knowing(fact), split) for split in found}


@READERS.register
class Animal10N(PublishedLayout):
    name = "animal10n"

    @staticmethod
    def find(root: Path) -> Splits | None:
        for folder in (root, root / "raw_image"):
            first = next((folder / "training").glob("*_img*"), None)
            if first and ANIMAL_NAME.match(first.name):
                folders = {"train": folder / "training", "test": folder / "testing"}
                return {s: partial(_animals, f, root, s) for s, f in folders.items()}
        return None


@READERS.register
class Food101N(PublishedLayout):
    name = "food101n"

    @staticmethod
    def find(root: Path) -> Splits | None:
        for folder in (root / "Food-101N_release", root):
            if (folder / "meta" / "imagelist.tsv").is_file():
                clean = folder.resolve().parent / "food-101"
                return {"train": partial(_noisy_food, folder), "test": partial(_clean_food, clean)}
        return None


@READERS.register
class Clothing1M(PublishedLayout):
    name = "clothing1m"

    @staticmethod
    def find(root: Path) -> Splits | None:
        for lists in (root, root / "annotations"):
            if (lists / "noisy_label_kv.txt").is_file():
                kinds = {"train": "noisy", "val": "clean", "test": "clean"}
                return {s: partial(_clothes, root, lists, k, s) for s, k in kinds.items()}
        return None


@READERS.register
class RepackedClothing1M(Folders):
    """The Jigsaw-ViT authors' copy, which is plain class folders."""

    name, priority, recipe = "repacked clothing1m", 1, "clothing1m"

    @classmethod
    def claims(cls, spec: DataSpec) -> bool:
        names = ("noisy_train", "clean_val", "clean_test")
        return spec.path is not None and all((spec.path / name).is_dir() for name in names)


def _animals(folder: Path, root: Path, split: str) -> ImageSet:
    labels = {}
    names, notes = list_images(folder, root)
    for name in names:
        if not (found := ANIMAL_NAME.match(Path(name).name)):
            raise RobustvitError(f"{root / name}: Animal-10N's names start with <label>_img")
        labels[name] = found[1]
    return labelled_files(root, labels, split=split, notes=notes)


def _noisy_food(root: Path) -> ImageSet:
    listed = (line.split("\t")[0] for line in lines_of(root / "meta" / "imagelist.tsv")[1:])
    return labelled_files(root, {f"images/{n}": n.split("/")[0] for n in listed}, split="train")


def _clean_food(root: Path) -> ImageSet:
    if not root.is_dir():
        raise RobustvitError(f"Food-101N is tested on Food-101; unpack that as {root}")
    listed = lines_of(root / "meta" / "test.txt")
    return labelled_files(root, {f"images/{n}.jpg": n.split("/")[0] for n in listed}, split="test")


def _clothes(root: Path, lists: Path, kind: str, split: str) -> ImageSet:
    table = lists / f"{kind}_label_kv.txt"
    classes = tuple(lines_of(lists / "category_names_eng.txt"))
    try:
        known = dict(line.rsplit(maxsplit=1) for line in lines_of(table))
        labels = {name: known[name] for name in lines_of(lists / f"{kind}_{split}_key_list.txt")}
        images = labelled_files(root, labels, split=split)
        targets = np.array([range(len(classes)).index(int(labels[n])) for n in images.names])
    except RobustvitError:
        raise
    except (KeyError, ValueError) as error:
        raise RobustvitError(f"{table} has a missing or invalid label: {error}") from error
    return replace(images, classes=classes, targets=targets, numbered=True)
