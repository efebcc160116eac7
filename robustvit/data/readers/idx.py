"""MNIST and its relatives as published: idx files, which may be gzipped."""

import gzip
import re
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from robustvit.data.arrays import images_from_arrays
from robustvit.data.image_set import ImageSet, Splits
from robustvit.data.readers.base import READERS, DataSpec, Reader
from robustvit.errors import RobustvitError, first_line, some_of

# Where torchvision puts them, seen from the folders that a user may name.
FOLDERS = ("", "raw", "MNIST/raw")
IMAGES = re.compile(r".*(train|t10k|test)-images[-.]idx3-ubyte(\.gz)?")


@READERS.register
class IdxFiles(Reader):
    name = "idx"

    @classmethod
    def claims(cls, spec: DataSpec) -> bool:
        return bool(spec.path and _image_files(spec.path))

    def splits(self) -> Splits:
        by_split: dict[str, dict[str, Path]] = {}
        for path in _image_files(self.path):  # an unpacked file sorts before its archive
            files = by_split.setdefault("train" if "train-" in path.name else "test", {})
            files.setdefault(path.name.removesuffix(".gz"), path)
        return {
            split: partial(self._open, split, [*files.values()])
            for split, files in by_split.items()
        }

    def training_images(self, splits: Splits) -> None:
        """The published splits are taken as they are."""

    def _open(self, split: str, files: list[Path]) -> ImageSet:
        if len(files) > 1:
            raise RobustvitError(
                f"{some_of(f.name for f in files)} could each be the {split} split; point at one"
            )
        name = re.sub(r"-images([-.])idx3", r"-labels\1idx1", files[0].name.removesuffix(".gz"))
        candidates = (files[0].with_name(name + suffix) for suffix in ("", ".gz"))
        labels = next((_read(path) for path in candidates if path.is_file()), None)
        return images_from_arrays(
            str(self.path), _read(files[0]), labels, split, label_base=self.spec.label_base
        )


def _image_files(path: Path) -> list[Path]:
    files = (
        [path]
        if path.is_file()
        else (f for name in FOLDERS for f in (path / name).glob("*-ubyte*"))
    )
    return sorted(
        file
        for file in files
        if IMAGES.fullmatch(file.name) and file.is_file() and not file.name.startswith(".")
    )


def _read(path: Path) -> np.ndarray:
    """The header is two zeros, 8 for bytes, the number of axes, and each axis's length."""
    try:
        is_packed = path.suffix == ".gz"
        content = (
            np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)
            if is_packed
            else np.memmap(path, mode="r")
        )
        if bytes(content[:3]) != b"\0\0\x08":
            raise ValueError("it has another header")
        start = 4 + 4 * int(content[3])
        return content[start:].reshape(content[4:start].view(">u4").tolist())
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise RobustvitError(
            f"{path} is damaged, or is no idx file: {first_line(error)}"
        ) from error
