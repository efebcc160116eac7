"""Recognise an image wherever it appears again, so that no split leaks into another."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from robustvit.data.checking import content_hash, content_hashes
from robustvit.data.image_files import FileReader
from robustvit.data.image_set import Images, ImageSet
from robustvit.data.parquet_files import PackedImages

# A larger training set is not read through, so its images are known only by their paths.
MAX_IMAGES_HASHED = 100_000
NOTHING = np.zeros(0, np.int64)
RECORD_KEYS = ("seen", "seen_pixels", "seen_paths")


@dataclass(frozen=True)
class KnownImages:
    """Hashes of some images: of their bytes, of their pixels, and of their absolute paths."""

    contents: np.ndarray
    pixels: np.ndarray
    paths: np.ndarray

    @classmethod
    def of(cls, *parts: ImageSet) -> Self:
        """By content if a part has been checked, and otherwise by path."""
        read = [part for part in parts if part.hashes is not None]
        return cls(
            _union(map(_stored_hashes, read)),
            _union(part.pixel_hashes for part in read if part.pixel_hashes is not None),
            _union(_path_hashes(p) for p in parts if p.hashes is None and Path(p.source).exists()),
        )

    @classmethod
    def seen_in_training(cls, record: Mapping[str, Any] | None) -> Self:
        """From a checkpoint's `data` entry, which another program's file does not have."""
        return cls(*(record[key].numpy() if record else NOTHING for key in RECORD_KEYS))

    def as_record(self) -> dict[str, torch.Tensor]:
        return dict(zip(RECORD_KEYS, map(torch.tensor, vars(self).values()), strict=True))

    def __or__(self, other: Self) -> Self:
        return type(self)(*map(np.union1d, vars(self).values(), vars(other).values()))

    def among(self, images: ImageSet) -> np.ndarray:
        """Which of `images` these are. Pixels are compared only if theirs have been hashed."""
        found = np.zeros(len(images), dtype=bool)
        if len(self.contents):
            found |= np.isin(_stored_hashes(images), self.contents)
        if images.pixel_hashes is not None:
            found |= np.isin(images.pixel_hashes, self.pixels)
        if len(self.paths):
            found |= np.isin(_path_hashes(images), self.paths)
        return found


def repeats(images: ImageSet) -> np.ndarray:
    """Which images are copies of an earlier one of the same set."""
    hashes = content_hashes(images) if images.pixel_hashes is None else images.pixel_hashes
    is_repeat = np.ones(len(images), dtype=bool)
    is_repeat[np.unique(hashes, return_index=True)[1]] = False
    return is_repeat


def byte_copies(images: ImageSet, others: ImageSet) -> np.ndarray:
    """Which of `images` are also among `others`. Only files of equal size need to be read."""
    suspects = np.arange(len(images))
    if isinstance(images.reader, FileReader) and isinstance(others.reader, FileReader):
        ours, theirs = _file_sizes(images), _file_sizes(others)
        suspects = np.flatnonzero(np.isin(ours, theirs) & (ours > 0))
        others = others.subset(np.flatnonzero(np.isin(theirs, ours)))
    found = np.zeros(len(images), dtype=bool)
    found[suspects] = np.isin(_stored_hashes(images.subset(suspects)), _stored_hashes(others))
    return found


def _union(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate([NOTHING, *parts]))


def with_stored_hashes(images: Images) -> Images:
    """Hash them now, so that several comparisons read them only once."""
    return replace(images, stored_hashes=_stored_hashes(images))


def _stored_hashes(images: ImageSet) -> np.ndarray:
    if images.stored_hashes is not None:
        return images.stored_hashes
    if images.originals:
        return content_hashes(replace(images, reader=images.originals, hashes=None))
    if images.hashes is None and isinstance(images.reader, PackedImages):
        return images.reader.hashes()[slice(None) if images.rows is None else images.rows]
    return content_hashes(images)


def _path_hashes(images: ImageSet) -> np.ndarray:
    source = Path(images.source)
    root = source.resolve().parent if source.is_file() else source.resolve()
    paths = (f"{root}/{name}".encode(errors="backslashreplace") for name in images.names)
    return np.fromiter(map(content_hash, paths), np.int64)


def _file_sizes(images: ImageSet) -> np.ndarray:
    sizes = np.zeros(len(images), np.int64)
    for at, name in enumerate(images.names):
        with suppress(OSError):  # the check of each image names such a file
            sizes[at] = Path(images.reader.root, name).stat().st_size  # type: ignore[attr-defined]
    return sizes
