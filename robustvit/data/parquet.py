"""Parquet files in the Hugging Face layout: a column of encoded images and one of labels."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robustvit.data.image_set import ImageSet, Unlabelled, index_classes
from robustvit.errors import RobustvitError, first_line, suggestion
from robustvit.files import cache_folder, digest, replacing

LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target", "wnid", "synset", "category")


@dataclass(frozen=True)
class PackedImages:
    """Parquet cannot seek to a row, so each file's images are unpacked once into the cache.

    A pack is the images end to end, then the offset of each, as int64.
    """

    packs: list[Path]
    offsets: list[np.ndarray]
    first_rows: np.ndarray

    def __call__(self, index: int) -> bytes:
        file = int(np.searchsorted(self.first_rows, index, side="right")) - 1
        start, end = self.offsets[file][index - self.first_rows[file] :][:2]
        with self.packs[file].open("rb") as stream:
            stream.seek(start)
            return stream.read(end - start)


def open_parquet(files: Sequence[Path], source: Path, split: str, column: str | None) -> ImageSet:
    names, labels, packs, offsets, class_lists = [], [], [], [], set()
    for path in files:
        try:
            with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                image_column, label_column = _columns(path, file.schema_arrow, column)
                class_lists.add(_class_names(file.schema_arrow, label_column))
                values: list[Any] = [""] * file.metadata.num_rows
                if label_column:
                    values = file.read([label_column])[label_column].to_pylist()
                pack = _unpack(path, file, image_column)
        except pa.ArrowException as error:
            raise RobustvitError(f"{path} is not readable Parquet: {first_line(error)}") from error
        if any(value is None or value == -1 for value in values):
            raise RobustvitError(f"{path} has rows without a label in column {label_column}")
        within = path.name if source.is_file() else path.relative_to(source).as_posix()
        names += [f"{within}#{row}" for row in range(len(values))]
        labels += values
        packs.append(pack)
        table_start = pack.stat().st_size - 8 * (len(values) + 1)
        offsets.append(np.fromfile(pack, dtype=np.int64, offset=table_start))
    if not names:
        raise RobustvitError(f"{source} holds no images")
    if len(class_lists) > 1:
        raise RobustvitError(f"the Parquet files of {source} list different classes")
    reader = PackedImages(packs, offsets, np.cumsum([0] + [len(o) - 1 for o in offsets]))
    if classes := class_lists.pop():
        if not set(labels) <= set(range(len(classes))):
            raise RobustvitError(f"{source} has labels outside its {len(classes)} classes")
        return ImageSet(str(source), names, classes, np.array(labels), reader, split, numbered=True)
    classes, targets = index_classes([str(label) for label in labels])
    if "" in classes and len(classes) > 1:
        raise RobustvitError(f"{source} has rows without a label")
    labelled = classes != ("",)
    return ImageSet(
        str(source), names, classes, targets, reader, split, label_base=None, labelled=labelled
    )


def _columns(path: Path, schema: pa.Schema, wanted: str | None) -> tuple[str, str]:
    images = [
        field.name
        for field in schema
        if pa.types.is_binary(field.type)
        or pa.types.is_large_binary(field.type)
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]
    if len(images) != 1:
        raise RobustvitError(f"{path} needs one column of encoded images, and has {len(images)}")
    others = {name.lower(): name for name in schema.names if name != images[0]}
    for name in [wanted] if wanted else LABEL_COLUMNS:
        if name.lower() in others:
            return images[0], others[name.lower()]
    if not wanted:
        return images[0], ""
    hint = suggestion(wanted, others.values()) if others else "it has only images"
    raise Unlabelled(f"{path} has no column {wanted} (--label-column); {hint}")


def _class_names(schema: pa.Schema, column: str) -> tuple[str, ...]:
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return tuple(described.get("info", {}).get("features", {}).get(column, {}).get("names", ()))


def _unpack(path: Path, file: pq.ParquetFile, column: str) -> Path:
    status = path.stat()
    version = digest(
        os.fspath(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )
    pack = cache_folder() / "parquet" / f"{version[:24]}.pack"
    if not pack.exists():
        with replacing(pack) as stream:
            ends = [0]
            for batch in file.iter_batches(batch_size=128, columns=[column]):
                for image in batch[column].to_pylist():
                    encoded = image["bytes"] if isinstance(image, dict) else image
                    if not encoded:
                        raise RobustvitError(f"{path}: row {len(ends) - 1} holds no image bytes")
                    ends.append(ends[-1] + stream.write(encoded))
            stream.write(np.array(ends, dtype=np.int64).tobytes())
    return pack
