"""Images in folders, labelled by their folder's name or by a file."""

import os
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path

from robustvit.data.decoding import SUFFIXES
from robustvit.data.image_set import ImageSet, Unreadable, index_classes
from robustvit.data.label_file import is_workbook, read_labels
from robustvit.errors import RobustvitError, some_of

UNREADABLE_SUFFIXES = {".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm"}
# Files that often lie among images, and that nobody would take for one.
PAPERS = {".csv", ".tsv", ".txt", ".md", ".json", ".xml", ".yaml", ".yml", ".xlsx", ".xls", ".ods"}
LITTER = {
    *("__macosx", "@eadir", "$recycle.bin", "lost+found", "system volume information"),
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__pycache__"),
}
MOST_FILE_BYTES = 1 << 30
KAGGLE_TABLE = "LOC_val_solution.csv"


@dataclass(frozen=True)
class FileReader:
    root: Path
    names: list[str]

    def __call__(self, index: int) -> bytes:
        path = self.root / self.names[index]
        if path.stat().st_size > MOST_FILE_BYTES:
            raise Unreadable(f"{self.names[index]} is over the limit of 1 GiB")
        return path.read_bytes()


def is_litter(name: str) -> bool:
    is_windows_mark = name.endswith(":Zone.Identifier")
    return name.startswith((".", "~$")) or name.lower() in LITTER or is_windows_mark


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_litter(path.name) and path.is_dir())


def list_images(folder: Path, root: Path) -> tuple[list[str], tuple[str, ...]]:
    """Every image below `folder`, as a path within `root`, and a note of any other files."""

    def refuse(error: OSError) -> None:
        raise error

    names, others = [], []
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        ancestors = {path.resolve() for path in (here, *here.parents)} if folders else set()
        folders[:] = [
            name
            for name in folders
            if not is_litter(name) and (here / name).resolve() not in ancestors
        ]
        within = here.relative_to(root)
        for name in filterfalse(is_litter, files):
            suffix = Path(name).suffix.lower()
            if suffix in UNREADABLE_SUFFIXES:
                raise RobustvitError(f"{here / name}: convert {suffix} images to PNG or JPEG")
            if suffix in SUFFIXES:
                names.append((within / name).as_posix())
            elif suffix not in PAPERS:
                others.append((within / name).as_posix())
    if not names:
        raise RobustvitError(f"{folder} holds no images")
    note = (
        f"Not read: {len(others)} files without an image's suffix ({some_of(sorted(others), 3)})."
    )
    return sorted(names), (note,) * bool(others)


def labelled_files(root: Path, labels: dict[str, str], **details: object) -> ImageSet:
    names = sorted(labels)
    classes, targets = index_classes([labels[name] for name in names])
    return ImageSet(str(root), names, classes, targets, FileReader(root, names), **details)  # type: ignore[arg-type]


def open_folder(
    folder: Path, root: Path, split: str, labels: Path | None, label_column: str | None
) -> ImageSet:
    names, notes = list_images(folder, root)
    depth = len(folder.relative_to(root).parts)
    parts = [name.split("/")[depth:] for name in names]
    class_folders = {part[0] for part in parts if len(part) > 1}
    labels = labels or _label_file_in(folder, has_classes=len(class_folders) > 1)
    if not labels and not class_folders:  # flat splits may share one table above them
        labels = _kaggle_table(folder, names[0]) or _label_file_in(root, has_classes=False)
    if labels is not None:
        found = read_labels(labels, names, label_column)
        return labelled_files(
            root, found.labels, split=split, label_base=found.base, notes=notes + found.notes
        )
    if label_column:
        raise RobustvitError(f"{folder} has no table; give --labels or leave out --label-column")
    if not class_folders:
        nameless = dict.fromkeys(names, "")
        return labelled_files(root, nameless, split=split, labelled=False, notes=notes)
    if loose := [part[0] for part in parts if len(part) == 1]:
        raise RobustvitError(f"{folder} has images outside any class folder: {some_of(loose)}")
    by_folder = {name: part[0] for name, part in zip(names, parts, strict=True)}
    return labelled_files(root, by_folder, split=split, from_folders=True, notes=notes)


def _label_file_in(folder: Path, has_classes: bool) -> Path | None:
    def is_table(path: Path) -> bool:
        # Beside class folders, a labels.txt usually lists the classes.
        is_list = path.name.lower() == "labels.txt" and not has_classes
        return not is_litter(path.name) and (path.suffix.lower() in (".csv", ".tsv") or is_list)

    tables = sorted(filter(is_table, folder.iterdir()))
    tables = [path for path in tables if path.stem.lower() == "labels"] or (
        [] if has_classes else tables
    )
    if len(tables) > 1:
        names = some_of(path.name for path in tables)
        raise RobustvitError(f"{folder} has several tables ({names}); choose one with --labels")
    if not tables and not has_classes:  # reading a workbook says how to save it
        tables = sorted(p for p in folder.iterdir() if is_workbook(p) and not is_litter(p.name))
    return tables[0] if tables else None


def _kaggle_table(folder: Path, an_image: str) -> Path | None:
    """Kaggle unpacks it four folders above the images."""
    if not Path(an_image).name.startswith("ILSVRC2012_val_"):
        return None
    places = (parent / KAGGLE_TABLE for parent in folder.resolve().parents[:4])
    return next((path for path in places if path.is_file()), None)
