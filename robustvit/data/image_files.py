"""Find the images in a folder."""

import os
from dataclasses import dataclass
from itertools import filterfalse, islice
from pathlib import Path

from robustvit.data.decoding import SUFFIXES
from robustvit.data.image_set import ImageSet, Unreadable, index_classes
from robustvit.errors import RobustvitError, some_of

UNREADABLE_SUFFIXES = {".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm"}
# Files that often lie among images, and that nobody would take for one.
DOCUMENTS = {
    ".csv",
    ".tsv",
    ".txt",
    ".md",
    ".json",
    ".xml",
    ".yaml",
    ".yml",
    ".xlsx",
    ".xls",
    ".ods",
}
SYSTEM_FILES = {
    *("__macosx", "@eadir", "$recycle.bin", "lost+found", "system volume information"),
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__pycache__"),
}
MAX_FILE_BYTES = 1 << 30


@dataclass(frozen=True)
class FileReader:
    root: Path
    names: list[str]

    def __call__(self, index: int) -> bytes:
        path = self.root / self.names[index]
        if path.stat().st_size > MAX_FILE_BYTES:
            raise Unreadable(f"{self.names[index]} is over the limit of 1 GiB")
        return path.read_bytes()


def is_system_file(name: str) -> bool:
    is_windows_mark = name.endswith(":Zone.Identifier")
    return name.startswith((".", "~$")) or name.lower() in SYSTEM_FILES or is_windows_mark


def subfolders(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.iterdir() if not is_system_file(path.name) and path.is_dir()
    )


def holds_more_images(folder: Path, count: int) -> bool:
    """Whether more than `count` images lie below `folder`. It stops looking at that many."""
    files = (name for _, _, names in os.walk(folder, followlinks=True) for name in names)
    images = (name for name in files if Path(name).suffix.lower() in SUFFIXES)
    return next(islice(filterfalse(is_system_file, images), count, None), None) is not None


def list_images(folder: Path, root: Path) -> tuple[list[str], tuple[str, ...]]:
    """Every image below `folder`, as a path within `root`, and a note of any other files."""

    def refuse(error: OSError) -> None:
        raise error

    names, others = [], []
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        ancestors = {path.resolve() for path in (here, *here.parents)} if folders else set()
        visible = filterfalse(is_system_file, folders)
        folders[:] = [name for name in visible if (here / name).resolve() not in ancestors]
        within = here.relative_to(root)
        for name in filterfalse(is_system_file, files):
            suffix = Path(name).suffix.lower()
            if suffix in UNREADABLE_SUFFIXES:
                raise RobustvitError(f"{here / name}: convert {suffix} images to PNG or JPEG")
            if suffix in SUFFIXES:
                names.append((within / name).as_posix())
            elif suffix not in DOCUMENTS:
                others.append((within / name).as_posix())
    if not names:
        raise RobustvitError(f"{folder} holds no images")
    examples = some_of(sorted(others), 3)
    note = f"Not read: {len(others)} files without an image's suffix ({examples})."
    return sorted(names), (note,) if others else ()


def labelled_files(root: Path, labels: dict[str, str], **details: object) -> ImageSet:
    names = sorted(labels)
    classes, targets = index_classes([labels[name] for name in names])
    return ImageSet(str(root), names, classes, targets, FileReader(root, names), **details)  # type: ignore[arg-type]


def unlabelled_files(root: Path, names: list[str], **details: object) -> ImageSet:
    return labelled_files(root, dict.fromkeys(names, ""), labelled=False, **details)
