"""Splits that are published as lists beside the images, as CUB's and Food-101's are."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from robustvit.data.image_set import ImageSet, Splits
from robustvit.data.labels.label_file import ImageIndex, lines_of
from robustvit.data.splits import SPLIT_OF
from robustvit.errors import RobustvitError, some_of
from robustvit.utils.facts import Fact

LIST_FOLDERS = ("", "meta", "annotations", "labels", "lists", "splits")
# Not any name with such a word in it: test_errors.txt may list a few images too.
LIST_NAME = re.compile(
    r"(?:(?:images?|list|split)[_-])?(train[_-]?val|training|train|validation|valid|val|testing|test)"
    r"[_-]?(?:list|set|split|images|files|labels|ids)?[_-]?\d*",
    re.IGNORECASE,
)
# CUB numbers its images in one file, and marks the training ones with 1 in the other.
CUB_IMAGES, CUB_SPLITS = "images.txt", "train_test_split.txt"


def listed_splits(images: ImageSet, folder: Path) -> Splits:
    """Empty unless the lists in or beside `folder` divide these very images."""
    # Beside a folder that is one split, the lists may name other folders' 1.png.
    if folder.resolve().name.lower() in SPLIT_OF or not (lists := list(_lists(folder))):
        return {}
    index, place = ImageIndex(images.names), {name: at for at, name in enumerate(images.names)}
    found: dict[str, list[ImageSet]] = defaultdict(list)
    for split, path, entries in lists:
        named = [_named_by(entry, index) for entry in entries]
        matches = [names[0] for names in named if len(names) == 1]
        rows = {place[name] for name in matches}
        if 2 * len(matches) > len(entries) and len(rows) < len(images):
            part = replace(images.subset(rows), split=split)
            if absent := sum(not names for names in named[1:]):  # past a header
                part = part.noting(f"Left out: {absent:,} entries of {path.name} with no image.")
            found[split].append(part.knowing(Fact(f"divided by {path.name}", "read")))
    whole_training = found.pop("trainval", [])
    if not found:
        return {}
    if "train" not in found and (whole_training or (rest := _rest(images, found))):
        found["train"] = [replace(part, split="train") for part in whole_training or [rest]]
    if list(found) == ["train"] and (rest := _rest(images, found)):
        found["test"] = [replace(rest, split="test")]
    return {split: partial(_only, split, candidates) for split, candidates in found.items()}


def _rest(images: ImageSet, found: dict[str, list[ImageSet]]) -> ImageSet:
    listed = {name for parts in found.values() for part in parts for name in part.names}
    rest = images.subset(at for at, name in enumerate(images.names) if name not in listed)
    return rest.knowing(Fact("those that no list names", "assumed"))


def _only(split: str, candidates: list[ImageSet]) -> ImageSet:
    if any(other.names != candidates[0].names for other in candidates):
        lists = some_of(
            candidate.facts[-1].text.removeprefix("divided by ") for candidate in candidates
        )
        raise RobustvitError(
            f"{lists} could each list the {split} split of {candidates[0].source}; "
            "move all but one away, or give --split all"
        )
    return candidates[0]


def _named_by(entry: str, index: ImageIndex) -> list[str]:
    """A line may also have a label, or a row's number."""
    cells = (cell.strip('"') for cell in re.split(r"[,;\t ]", entry) if not cell.isdecimal())
    return index.find(entry) or next(filter(None, map(index.find, filter(None, cells))), [])


def _lists(folder: Path) -> Iterator[tuple[str, Path, list[str]]]:
    """A split, a file, and the entries that this file gives that split."""
    bases = (folder, folder.resolve().parent)
    for place in (base / name for base in bases for name in LIST_FOLDERS):
        if (place / CUB_IMAGES).is_file() and (place / CUB_SPLITS).is_file():
            names, marks = (dict(_pairs(place / name)) for name in (CUB_IMAGES, CUB_SPLITS))
            for split, mark in (("train", "1"), ("test", "0")):
                yield split, place / CUB_SPLITS, [names[n] for n in names if marks.get(n) == mark]
            return
        for path in sorted(place.glob("*.[ctCT][sxSX][vtVT]")):
            if named := LIST_NAME.fullmatch(path.stem):
                with suppress(RobustvitError, OSError):  # such as a log that is not text
                    yield SPLIT_OF.get(named[1].lower(), "trainval"), path, lines_of(path)


def _pairs(path: Path) -> Iterator[tuple[str, str]]:
    for line in lines_of(path):
        number, *rest = line.split(maxsplit=1)
        yield number, "".join(rest)
