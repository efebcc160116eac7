"""Parquet files in the Hugging Face layout: a column of encoded images and one of labels."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robustvit.data.checking import content_hash
from robustvit.data.columns import (
    NAME_TITLES,
    SPLIT_TITLES,
    Column,
    LabelColumns,
    one_hot_columns,
    plain,
    split_column,
    table_openers,
    titled_column,
)
from robustvit.data.image_set import ImageSet, Splits, Unlabelled
from robustvit.devices import rank_and_world
from robustvit.errors import RobustvitError, first_line, suggestion
from robustvit.facts import Fact
from robustvit.files import cache_folder, digest, in_turn, remove_drafts, replacing


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except pa.ArrowException as error:
        raise RobustvitError(f"{path} is not readable Parquet: {first_line(error)}") from error


@dataclass
class Shard:
    """One file. Parquet cannot seek to a row, so its images are unpacked once into the cache.

    A pack is the images end to end, then the offset of each, as int64.
    """

    path: Path
    schema: pa.Schema
    rows: int
    pack: Path
    offsets: np.ndarray | None = field(default=None, repr=False)

    @classmethod
    def at(cls, path: Path) -> "Shard":
        status = path.stat()
        version = digest(
            os.fspath(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
        )
        pack = cache_folder() / "parquet" / f"{version[:24]}.pack"
        with _opened(path) as file:
            return cls(path, file.schema_arrow, file.metadata.num_rows, pack)

    @property
    def image_column(self) -> str:
        found = [
            column.name
            for column in self.schema
            if pa.types.is_binary(column.type)
            or pa.types.is_large_binary(column.type)
            or (pa.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0)
        ]
        if len(found) != 1:
            problem = f"needs one column of encoded images, and has {len(found)}"
            raise RobustvitError(f"{self.path} {problem}")
        return found[0]

    def texts(self, title: str) -> list[str]:
        if title not in self.schema.names:
            raise RobustvitError(f"{self.path} has no column {title}, as the other files have")
        with _opened(self.path) as file:
            values = file.read([title])[title].to_pylist()
        return ["" if value is None or value != value else str(value) for value in values]

    def class_names(self, title: str) -> tuple[str, ...]:
        described = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}"))
        return tuple(described.get("info", {}).get("features", {}).get(title, {}).get("names", ()))

    def images(self) -> Iterator[bytes]:
        column = self.image_column
        with _opened(self.path) as file:
            batches = file.iter_batches(batch_size=128, columns=[column])
            cells = (cell for batch in batches for cell in batch[column].to_pylist())
            for row, cell in enumerate(cells):
                if not (encoded := cell["bytes"] if isinstance(cell, dict) else cell):
                    raise RobustvitError(f"{self.path}: row {row} holds no image bytes")
                yield encoded

    def unpacked(self) -> np.ndarray:
        """The pack's offsets. Of several processes, one writes it and the others wait."""
        if self.offsets is None and not self._finds_whole_pack():
            with in_turn(self.pack):
                if not self._finds_whole_pack():
                    remove_drafts(self.pack)
                    with replacing(self.pack) as stream:
                        self.offsets = np.cumsum([0, *map(stream.write, self.images())])
                        stream.write(self.offsets.astype(np.int64).tobytes())
        assert self.offsets is not None
        return self.offsets

    def _finds_whole_pack(self) -> bool:
        end = self.pack.stat().st_size - 8 * (self.rows + 1) if self.pack.exists() else -1
        if end >= 0:
            offsets = np.fromfile(self.pack, dtype=np.int64, offset=end)
            self.offsets = offsets if (offsets[0], offsets[-1]) == (0, end) else None
        return self.offsets is not None

    def hashes(self) -> np.ndarray:
        """Of each image, without the disk that unpacking takes."""
        path = self.pack.with_suffix(".hashes")
        if not path.exists() or path.stat().st_size != 8 * self.rows:
            with replacing(path) as stream:
                stream.write(np.fromiter(map(content_hash, self.images()), np.int64).tobytes())
        return np.fromfile(path, dtype=np.int64)


class PackedImages:
    def __init__(self, shards: list[Shard]) -> None:
        self.shards, self.first_rows = shards, np.cumsum([0] + [shard.rows for shard in shards])

    def __call__(self, index: int) -> bytes:
        at = int(np.searchsorted(self.first_rows, index, side="right")) - 1
        start, end = self.shards[at].unpacked()[index - self.first_rows[at] :][:2]
        with self.shards[at].pack.open("rb") as stream:
            stream.seek(start)
            return stream.read(end - start)

    def unpack(self) -> None:
        """Each rank starts at another file, so that they share the work."""
        rank, world = rank_and_world()
        first = rank * len(self.shards) // world
        for shard in self.shards[first:] + self.shards[:first]:
            shard.unpacked()

    def hashes(self) -> np.ndarray:
        return np.concatenate([shard.hashes() for shard in self.shards])


def read_parquet(
    files: Sequence[Path], source: Path, split: str, wanted: str | None, reads_labels: bool = True
) -> Splits:
    """An opener for `split`, and for those that a column gives. No image is unpacked yet."""
    shards = [Shard.at(path) for path in files]
    names = [
        f"{within}#{row}"
        for shard in shards
        for within in [
            source.name if source.is_file() else shard.path.relative_to(source).as_posix()
        ]
        for row in range(shard.rows)
    ]
    if not names:
        raise RobustvitError(f"{source} holds no images")
    image_column = shards[0].image_column
    titles = [
        "" if each.name == image_column or pa.types.is_nested(each.type) else each.name
        for each in shards[0].schema
    ]

    @cache
    def column(at: int) -> list[str]:
        return [text for shard in shards for text in shard.texts(titles[at])]

    targets, facts = np.zeros(len(names), np.int64), (Fact("Parquet", "read"),)
    images = ImageSet(
        str(source), names, ("",), targets, PackedImages(shards), split, labelled=False, facts=facts
    )
    columns = _label_columns(titles, column, wanted, files[0]) if reads_labels else None
    labels, class_lists = None, {tuple[str, ...]()}
    if columns:
        labels = columns, list(map(columns.label, zip(*map(column, columns.places), strict=True)))
    if columns and not columns.is_one_hot:
        class_lists = {shard.class_names(columns.titles[0]) for shard in shards}
    if len(class_lists) > 1:
        raise RobustvitError(f"the Parquet files of {source} list different classes")

    def split_names(at: int) -> list[str]:
        named = dict(enumerate(shards[0].class_names(titles[at])))
        return [named.get(int(cell), cell) if cell.isdecimal() else cell for cell in column(at)]

    splitting = split_column(titles, split_names, columns)
    splits = (splitting, split_names(splitting.place)) if splitting else None
    table = source.name if len(files) > 1 else files[0].name
    return table_openers(images, table, labels, splits, class_lists.pop())


def _label_columns(
    titles: list[str], column: Column, wanted: str | None, path: Path
) -> LabelColumns | None:
    if found := titled_column(titles, column, wanted, path):
        return found
    others = [title for title in titles if title]
    if wanted:
        hint = suggestion(wanted, others) if others else "it has only images"
        raise Unlabelled(f"{path} has no column {wanted} (--label-column); {hint}")
    others = [title for title in others if plain(title) not in (*NAME_TITLES, *SPLIT_TITLES)]
    if len(others) != 1:
        return one_hot_columns(titles, column)
    at = titles.index(others[0])
    repeats = len(set(column(at))) < len(column(at))  # unlike a caption or a number for each row
    return LabelColumns((at,), (others[0],), "assumed") if repeats else None
