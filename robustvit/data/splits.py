"""Find the folders and files that hold each split, under the names that people give them."""

import re
from collections.abc import Collection
from pathlib import Path

from robustvit.data.folders import is_litter, subfolders
from robustvit.errors import RobustvitError, some_of

MOST_FOLDERS_AMONG_SPLITS = 8
KAGGLE_IMAGES = "ILSVRC/Data/CLS-LOC"
SPLIT_OF = {
    **dict.fromkeys(("train", "training", "noisy_train"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "clean_val"), "val"),
    **dict.fromkeys(("test", "testing", "clean_test"), "test"),
}


def split_named_in(name: str) -> str | None:
    """By its last word that names one, as in `test_set`, `trainLabels` or `data/val-0001`."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return next(filter(None, (SPLIT_OF.get(word.lower()) for word in reversed(words))), None)


def split_folders(root: Path, labels: Path | None) -> dict[str, Path]:
    if (root / KAGGLE_IMAGES).is_dir():
        root /= KAGGLE_IMAGES
    folders = subfolders(root)
    # An unpacked archive is one folder with everything inside it.
    is_wrapper = len(folders) == 1 and folders[0].name.lower() not in SPLIT_OF
    if (
        is_wrapper
        and not labels
        and len(subfolders(folders[0])) > 1
        and not any(root.glob("*.[ct]sv"))
    ):
        return split_folders(folders[0], labels)
    splits = _named_splits(root, folders)
    # `train` beside `car`, or `valid` beside `invalid`, is a class if it holds only images.
    is_flat = not any(subfolders(f) or any(f.glob("*.[ct]sv")) for f in splits.values())
    if not splits or (len(splits) == 1 < len(folders) and is_flat and not labels):
        return {"all": root}
    # ImageNet's and Kaggle's test folders have no labels, so their `val` is what gets scored.
    if "val" in splits and "test" in splits and not subfolders(splits["test"]):
        has_own_table = any(splits["test"].glob("*.[ct]sv"))
        if labels or not has_own_table:
            del splits["test"]
    return splits


def _named_splits(root: Path, folders: list[Path]) -> dict[str, Path]:
    found: dict[str, list[Path]] = {}
    for folder in folders:
        if split := SPLIT_OF.get(folder.name.lower()):
            found.setdefault(split, []).append(folder)
    # `test_set` is a split beside another one, but `test_tube` among many is a class.
    loose: dict[str, list[Path]] = {}
    for folder in folders if len(folders) <= MOST_FOLDERS_AMONG_SPLITS else ():
        if (split := split_named_in(folder.name)) and subfolders(folder):
            loose.setdefault(split, []).append(folder)
    found = loose | found if len(loose | found) > 1 else found
    for split, rivals in found.items():
        if len(rivals) > 1:
            names = some_of(folder.name for folder in rivals)
            raise RobustvitError(f"{names} of {root} could each be the {split} split; point at one")
    return {split: rivals[0] for split, rivals in found.items()}


def parquet_files(root: Path) -> dict[str, list[Path]]:
    if root.is_file():
        return {"all": [root]}
    folders = subfolders(root)
    by_split: dict[str, list[Path]] = {}
    # A hub snapshot keeps them one level down. Many folders are classes, not worth searching.
    for folder in [root, *folders] if len(folders) <= MOST_FOLDERS_AMONG_SPLITS else [root]:
        for path in sorted(folder.glob("*.parquet")):
            split = split_named_in(path.relative_to(root).as_posix()) or "all"
            if not is_litter(path.name):
                by_split.setdefault(split, []).append(path)
    for split, files in by_split.items():
        if len({path.parent for path in files}) > 1:
            raise RobustvitError(f"{root} has {split} files in several folders; point at one")
    return by_split


def choose_split(splits: Collection[str], wanted: str | None, data: object) -> str:
    """The one that is wanted; by default the one on which results are reported."""
    if wanted is None:
        return next(name for name in ("test", "val", "all", "train") if name in splits)
    split = SPLIT_OF.get(wanted.lower(), wanted)
    if split not in splits:
        raise RobustvitError(f"{data} has no split {split}, only {some_of(splits)}")
    return split
