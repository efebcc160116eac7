"""Splits that are published as lists beside the images, as CUB's and Food-101's are."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from robustvit.data.folders import is_litter
from robustvit.data.image_set import ImageSet, Splits
from robustvit.data.label_file import ImageIndex, lines_of
from robustvit.data.splits import split_named_in
from robustvit.errors import RobustvitError, some_of
from robustvit.facts import Fact

LIST_FOLDERS = ("", "meta", "annotations", "labels", "lists", "splits")
# CUB numbers its images in one file, and marks the training ones with 1 in the other.
CUB_IMAGES, CUB_SPLITS = "images.txt", "train_test_split.txt"


def listed_splits(images: ImageSet, folder: Path) -> Splits:
    """Empty unless the lists in or beside `folder` divide these very images."""
    lists = list(_lists(folder))
    if len({split for split, _, _ in lists}) < 2:
        return {}
    index, place = ImageIndex(images.names), {name: at for at, name in enumerate(images.names)}
    found: dict[str, dict[Path, set[int]]] = defaultdict(dict)
    for split, path, entries in lists:
        matches = [names for entry in entries if len(names := _named_by(entry, index)) == 1]
        if 2 * len(matches) > len(entries):
            found[split][path] = {place[name] for (name,) in matches}
    parts = [next(iter(rivals.values())) for rivals in found.values()]
    # Lists that name the same files, such as 1.png, are those of other folders.
    if len(parts) < 2 or 2 * len(set.intersection(*parts)) > min(map(len, parts)):
        return {}
    return {split: partial(_part, images, split, rivals) for split, rivals in found.items()}


def _part(images: ImageSet, split: str, rivals: dict[Path, set[int]]) -> ImageSet:
    (path, rows), *others = rivals.items()
    if any(other != rows for _, other in others):
        raise RobustvitError(
            f"{some_of(rivals)} could each list the {split} split of {images.source}; "
            "move all but one away, or give --split all"
        )
    part = replace(images.subset(rows), split=split)
    return part.knowing(Fact(f"divided by {path.name}", "read"))


def _named_by(entry: str, index: ImageIndex) -> list[str]:
    """A line may go on with a label."""
    return index.find(entry) or index.find(re.split(r"[,;\t ]", entry)[0])


def _lists(folder: Path) -> Iterator[tuple[str, Path, list[str]]]:
    """A split, a file, and the entries that this file gives that split."""
    for place in (
        base / name for base in (folder, folder.resolve().parent) for name in LIST_FOLDERS
    ):
        if (place / CUB_IMAGES).is_file() and (place / CUB_SPLITS).is_file():
            names, marks = (dict(_pairs(place / name)) for name in (CUB_IMAGES, CUB_SPLITS))
            for split, mark in (("train", "1"), ("test", "0")):
                yield split, place / CUB_SPLITS, [names[n] for n in names if marks.get(n) == mark]
            return
        for path in sorted(place.glob("*.txt")):
            if not is_litter(path.name) and (named := split_named_in(path.stem)):
                with suppress(RobustvitError, OSError):  # such as a log that is not text
                    yield named, path, lines_of(path)


def _pairs(path: Path) -> Iterator[tuple[str, str]]:
    for line in lines_of(path):
        number, *rest = line.split(maxsplit=1)
        yield number, "".join(rest)
