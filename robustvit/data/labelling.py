"""Label a folder's images by their subfolders, or by the table that belongs to them."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from robustvit.data.folders import (
    is_litter,
    labelled_files,
    list_images,
    subfolders,
    unlabelled_files,
)
from robustvit.data.image_set import ImageSet
from robustvit.data.label_file import is_workbook, read_labels
from robustvit.data.splits import SPLIT_OF, split_named_in
from robustvit.errors import RobustvitError, some_of

KAGGLE_TABLE = "LOC_val_solution.csv"
MOST_TABLES_TRIED = 10


def open_folder(
    folder: Path, root: Path, split: str, labels: Path | None, label_column: str | None
) -> ImageSet:
    return open_divided(folder, root, split, labels, label_column)[0]


def open_unlabelled(folder: Path, root: Path, split: str) -> ImageSet:
    names, notes = list_images(folder, root)
    return unlabelled_files(root, names, split=split, notes=notes)


def open_divided(
    folder: Path, root: Path, split: str, labels: Path | None, label_column: str | None
) -> tuple[ImageSet, dict[str, ImageSet]]:
    """All the images, and their parts if the table has a column of splits."""
    names, notes = list_images(folder, root)
    depth = len(folder.relative_to(root).parts)
    parts = [name.split("/")[depth:] for name in names]
    class_folders = {part[0] for part in parts if len(part) > 1}
    labels = labels or _table_in(folder, has_classes=len(class_folders) > 1)
    if not labels and not class_folders:
        labels = _kaggle_table(folder, names[0]) or _shared_table(folder, root, split, names[0])
    if labels is not None:
        found = read_labels(labels, names, label_column)
        images = labelled_files(
            root, found.labels, split=split, label_base=found.base, notes=notes + found.notes
        )
        return images, _by_split(images, found.splits, labels)
    if label_column:
        raise RobustvitError(f"{folder} has no table; give --labels or leave out --label-column")
    if not class_folders:
        notes += _likely_tables(folder, names)
        return unlabelled_files(root, names, split=split, notes=notes), {}
    _check_class_folders(folder, parts)
    by_folder = {name: part[0] for name, part in zip(names, parts, strict=True)}
    return labelled_files(root, by_folder, split=split, from_folders=True, notes=notes), {}


def _by_split(images: ImageSet, typed: dict[str, str], table: Path) -> dict[str, ImageSet]:
    rows = defaultdict(list)
    for at, name in enumerate(images.names):
        rows[SPLIT_OF.get(typed.get(name, ""))].append(at)
    if None in rows and len(rows) > 1:
        name = images.names[rows[None][0]]
        raise RobustvitError(f"{table}: the split of {name} is not train, val or test")
    return {s: replace(images.subset(at), split=s) for s, at in rows.items() if s is not None}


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


def tables_in(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if not is_litter(path.name)
        and (path.suffix.lower() in (".csv", ".tsv") or path.name.lower() == "labels.txt")
    )


def _table_in(folder: Path, has_classes: bool) -> Path | None:
    # Beside class folders, a labels.txt usually lists the classes.
    tables = [t for t in tables_in(folder) if not (has_classes and t.suffix.lower() == ".txt")]
    if not tables and not has_classes:  # reading a workbook says how to save it
        tables = sorted(p for p in folder.iterdir() if is_workbook(p) and not is_litter(p.name))
    named = [path for path in tables if path.stem.lower() == "labels"]
    return _only(named or ([] if has_classes else tables))


def _only(tables: Sequence[Path]) -> Path | None:
    if len(tables) > 1:
        names = some_of(path.name for path in tables)
        raise RobustvitError(
            f"{tables[0].parent} has several tables ({names}); choose with --labels"
        )
    return tables[0] if tables else None


def _shared_table(folder: Path, root: Path, split: str, an_image: str) -> Path | None:
    """Flat splits may have their tables above them: one for each, or one for all."""
    if folder == root:
        return None
    by_split = defaultdict(list)
    for path in tables_in(root):
        by_split[split_named_in(path.stem)].append(path)
    if by_split[split]:
        return _only(by_split[split])
    table = _only([t for t in by_split[None] if t.stem.lower() == "labels"] or by_split[None])
    twins = [f / Path(an_image).name for f in subfolders(folder.parent)]
    twins = [path for path in twins if path.is_file()]
    if table and len(twins) > 1:  # train/1.png and test/1.png: its rows must say which they mean
        read_labels(table, [path.relative_to(root).as_posix() for path in twins])
    return table


def _kaggle_table(folder: Path, an_image: str) -> Path | None:
    """Kaggle unpacks it four folders above the images."""
    if not Path(an_image).name.startswith("ILSVRC2012_val_"):
        return None
    places = (parent / KAGGLE_TABLE for parent in folder.resolve().parents[:4])
    return next((path for path in places if path.is_file()), None)


def _likely_tables(folder: Path, names: Sequence[str]) -> tuple[str, ...]:
    """Files nearby that name these images. They may hold predictions, so none is taken."""
    stem, found = Path(names[0]).stem.encode(errors="ignore"), []
    nearby = (
        p for f in (folder, folder.resolve().parent) for p in sorted(f.glob("*.[ct][sx][vt]"))
    )
    for path in list(nearby)[:MOST_TABLES_TRIED]:
        with suppress(OSError), path.open("rb") as stream:
            found += [path.name] * (len(stem) > 3 and stem in stream.read(16 << 20))
    return (f"{some_of(found)} names these images; --labels would use it.",) * bool(found)
