"""Images in folders, labelled by their folder's name or by a file."""

import os
from dataclasses import dataclass
from pathlib import Path

from robustvit.data.decoding import SUFFIXES
from robustvit.data.image_set import ImageSet, Unlabelled, index_classes
from robustvit.data.label_file import read_labels
from robustvit.errors import RobustvitError, some_of

UNREADABLE_SUFFIXES = {".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm"}


@dataclass(frozen=True)
class FileReader:
    root: Path
    names: list[str]

    def __call__(self, index: int) -> bytes:
        return (self.root / self.names[index]).read_bytes()


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_litter(path.name) and path.is_dir())


def list_images(folder: Path, root: Path) -> list[str]:
    """Every image below `folder`, as a path within `root`."""

    def refuse(error: OSError) -> None:
        raise error

    names = []
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        ancestors = {path.resolve() for path in (here, *here.parents)} if folders else set()
        folders[:] = [
            name
            for name in folders
            if not is_litter(name) and (here / name).resolve() not in ancestors
        ]
        within = here.relative_to(root)
        for name in files:
            suffix = "" if is_litter(name) else Path(name).suffix.lower()
            if suffix in UNREADABLE_SUFFIXES:
                raise RobustvitError(f"{here / name}: convert {suffix} images to PNG or JPEG")
            if suffix in SUFFIXES:
                names.append((within / name).as_posix())
    if not names:
        raise RobustvitError(f"{folder} holds no images")
    return sorted(names)


def labelled_files(root: Path, labels: dict[str, str], **details: object) -> ImageSet:
    names = sorted(labels)
    classes, targets = index_classes([labels[name] for name in names])
    return ImageSet(str(root), names, classes, targets, FileReader(root, names), **details)  # type: ignore[arg-type]


def open_folder(
    folder: Path, root: Path, split: str, labels: Path | None, label_column: str | None
) -> ImageSet:
    names = list_images(folder, root)
    depth = len(folder.relative_to(root).parts)
    parts = [name.split("/")[depth:] for name in names]
    class_folders = {part[0] for part in parts if len(part) > 1}
    labels = labels or _label_file_in(folder, has_classes=len(class_folders) > 1)
    if not labels and not class_folders:  # flat splits may share one table above them
        labels = _label_file_in(root, has_classes=False)
    if labels is not None:
        found = read_labels(labels, names, label_column)
        return labelled_files(
            root, found.labels, split=split, label_base=found.base, notes=found.notes
        )
    if label_column and class_folders:
        raise RobustvitError(f"{folder} is labelled by its folders; leave out --label-column")
    if not class_folders:
        raise Unlabelled(f"{folder} has no class folders; give its labels with --labels FILE")
    if loose := [part[0] for part in parts if len(part) == 1]:
        raise RobustvitError(f"{folder} has images outside any class folder: {some_of(loose)}")
    by_folder = {name: part[0] for name, part in zip(names, parts, strict=True)}
    return labelled_files(root, by_folder, split=split, from_folders=True)


def _label_file_in(folder: Path, has_classes: bool) -> Path | None:
    tables = [
        path
        for path in sorted(folder.iterdir())
        if path.suffix.lower() in (".csv", ".tsv") and not is_litter(path.name)
    ]
    tables = [path for path in tables if path.stem.lower() == "labels"] or (
        [] if has_classes else tables
    )
    if len(tables) > 1:
        names = some_of(path.name for path in tables)
        raise RobustvitError(f"{folder} has several tables ({names}); choose one with --labels")
    return tables[0] if tables else None
