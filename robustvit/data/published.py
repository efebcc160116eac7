"""The noisy-label data sets, in the layouts in which they were published."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from robustvit.data.folders import labelled_files, list_images
from robustvit.data.image_set import ImageSet, Splits
from robustvit.data.label_file import lines_of
from robustvit.errors import RobustvitError

ANIMAL_NAME = re.compile(r"(\d+)_img")


def find_layout(root: Path) -> tuple[str, Splits] | None:
    """The data set's name, which is also its recipe's, and its splits."""
    for folder in (root, root / "raw_image"):
        first = next((folder / "training").glob("*_img*"), None)
        if first and ANIMAL_NAME.match(first.name):
            folders = {"train": folder / "training", "test": folder / "testing"}
            return "animal10n", {s: partial(_animals, f, root, s) for s, f in folders.items()}
    for folder in (root / "Food-101N_release", root):
        if (folder / "meta" / "imagelist.tsv").is_file():
            splits: Splits = {"train": partial(_noisy_food, folder)}
            clean = folder.resolve().parent / "food-101"
            return "food101n", splits | {"test": partial(_clean_food, clean)}
    for lists in (root, root / "annotations"):
        if (lists / "noisy_label_kv.txt").is_file():
            kinds = {"train": "noisy", "val": "clean", "test": "clean"}
            return "clothing1m", {s: partial(_clothes, root, lists, k, s) for s, k in kinds.items()}
    return None


def layout_name(root: Path) -> str | None:
    # The Jigsaw-ViT authors' repack of Clothing1M is plain class folders under these names.
    if all((root / name).is_dir() for name in ("noisy_train", "clean_val", "clean_test")):
        return "clothing1m"
    layout = find_layout(root)
    return layout[0] if layout else None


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
