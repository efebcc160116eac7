"""Label a folder's images by their subfolders, or by the table that belongs to them."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from robustvit.data.columns import divided
from robustvit.data.detect import EXPORT_INDEX, Folder
from robustvit.data.folders import labelled_files, unlabelled_files
from robustvit.data.image_set import ImageSet, Unlabelled
from robustvit.data.label_file import read_labels
from robustvit.errors import RobustvitError, some_of
from robustvit.facts import Fact


def read_folder(
    folder: Folder, label_column: str | None = None, reads_labels: bool = True
) -> tuple[ImageSet, dict[str, ImageSet]]:
    """All the images, and their parts if the table has a column of splits."""
    root, names, details = folder.root, folder.names, {"split": folder.split, "notes": folder.notes}
    if folder.table:
        found = read_labels(folder.table, names, label_column)
        images = labelled_files(root, found.labels, **details).noting(*found.notes)
        images = images.knowing(Fact("images and a table", "read"))
        images = replace(images, adversarial=(root.resolve().parent / EXPORT_INDEX).exists())
        images = found.columns.applied_to(images, folder.table.name)
        typed = [found.splits.get(name, "") for name in images.names]
        return images, divided(images, typed, folder.table)
    if label_column:
        raise Unlabelled(f"{folder.path} has no table; give --labels or leave out --label-column")
    depth = len(folder.path.relative_to(root).parts)
    parts = [name.split("/")[depth:] for name in names]
    if not reads_labels or all(len(part) == 1 for part in parts):
        return unlabelled_files(root, names, **details).knowing(Fact("images alone", "read")), {}
    _check_class_folders(folder.path, parts)
    by_folder = {name: part[0] for name, part in zip(names, parts, strict=True)}
    images = labelled_files(root, by_folder, from_folders=True, **details)
    return images.knowing(Fact("class folders", "read")), {}


def _check_class_folders(folder: Path, parts: list[list[str]]) -> None:
    if loose := [part[0] for part in parts if len(part) == 1]:
        raise RobustvitError(f"{folder} has images outside any class folder: {some_of(loose)}")
    inside = defaultdict(set)
    for part in parts:
        inside[part[0]].add(part[1] if len(part) > 2 else "")
    first, *others = inside.values()
    if others and len(first) > 1 and "" not in first and all(o == first for o in others):
        raise RobustvitError(
            f"{some_of(inside)} of {folder} all hold {some_of(sorted(first))}, so either level "
            "could be the classes; point --data at one folder, or give --labels"
        )
