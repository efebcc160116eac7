"""Label a folder's images by their subfolders, or by the table that belongs to them."""

from collections import defaultdict
from functools import partial
from pathlib import Path

from robustvit.data.columns import table_openers
from robustvit.data.detect import EXPORT_INDEX, Folder
from robustvit.data.folders import labelled_files, unlabelled_files
from robustvit.data.image_set import ImageSet, Splits, Unlabelled
from robustvit.data.label_file import read_labels
from robustvit.errors import RobustvitError, some_of
from robustvit.facts import Fact


def read_folder(
    folder: Folder, label_column: str | None = None, reads_labels: bool = True
) -> Splits:
    """An opener for the folder's own split, and for those that a column of its table gives."""
    if folder.table is None:
        return {folder.split: partial(_without_table, folder, label_column, reads_labels)}
    found = read_labels(folder.table, folder.names, label_column)
    rows = unlabelled_files(
        folder.root,
        list(found.labels),
        split=folder.split,
        adversarial=(folder.root.resolve().parent / EXPORT_INDEX).exists(),
        facts=(Fact("images and a table", "read"),),
        notes=folder.notes + found.notes,
    )
    labels = found.columns, [found.labels[name] for name in rows.names]
    column = found.split_column
    splits = (column, [found.splits[name] for name in rows.names]) if column else None
    return table_openers(rows, folder.table.name, labels, splits)


def _without_table(folder: Folder, label_column: str | None, reads_labels: bool) -> ImageSet:
    root, names, details = folder.root, folder.names, {"split": folder.split, "notes": folder.notes}
    if label_column:
        raise Unlabelled(f"{folder.path} has no table; give --labels or leave out --label-column")
    depth = len(folder.path.relative_to(root).parts)
    parts = [name.split("/")[depth:] for name in names]
    if not reads_labels or all(len(part) == 1 for part in parts):
        return unlabelled_files(root, names, **details).knowing(Fact("images alone", "read"))
    _check_class_folders(folder.path, parts)
    by_folder = {name: part[0] for name, part in zip(names, parts, strict=True)}
    images = labelled_files(root, by_folder, from_folders=True, **details)
    return images.knowing(Fact("class folders", "read"))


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
