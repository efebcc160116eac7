"""Carry outcomes over from a run on other images, for the images that both runs have."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robustvit.errors import RobustvitError
from robustvit.runs.identity import conflict
from robustvit.runs.manifest import Manifest, has_top1, read_manifest
from robustvit.runs.outcomes import Outcomes, OutcomeStore, read_outcomes
from robustvit.utils.files import as_utf8, atomic_write

IMAGE_LIST, COLUMNS = "images.parquet", ["image", "class", "hash"]
Identities = Sequence[tuple[str, str, int]]
# Left in a folder whose images became unreadable while it ran.
UNREADABLE_LIST = "unreadable.txt"


def _as_stored(images: Identities) -> Identities:
    return [(as_utf8(name), as_utf8(label), content) for name, label, content in images]


def write_image_list(folder: Path, images: Identities) -> None:
    table = pa.table(list(zip(*_as_stored(images), strict=True)), names=COLUMNS)
    with atomic_write(folder / IMAGE_LIST) as stream:
        pq.write_table(table, stream, write_page_checksum=True)


def listed_count(folder: Path) -> int | None:
    """How many images the run had, if the folder has a sound list of them."""
    with suppress(pa.ArrowException, OSError):
        return pq.read_metadata(folder / IMAGE_LIST).num_rows
    return None


def why_not_reusable(folder: Path, manifest: Manifest) -> str | None:
    """Why the folder's outcomes are not this run's, even for the same image."""
    old = read_manifest(folder)
    if not (folder / IMAGE_LIST).is_file():
        return f"no {IMAGE_LIST}; its own command, run again, writes that"
    return conflict(old, manifest, any_images=True)


def carry_over(
    folder: Path,
    store: OutcomeStore,
    manifest: Manifest,
    images: Identities,
    labels: Mapping[str, np.ndarray | None],
    mine: np.ndarray,
) -> int:
    """An outcome carries over if its image has the same name, content and label."""
    try:
        listed = pq.read_table(folder / IMAGE_LIST, page_checksum_verification=True).to_pydict()
    except (pa.ArrowException, OSError) as error:
        raise RobustvitError(f"{folder / IMAGE_LIST} is damaged") from error
    place_of = {image: at for at, image in enumerate(_as_stored(images)) if mine[at]}
    theirs = zip(*(listed[column] for column in COLUMNS), strict=True)
    places, count = np.array([place_of.get(image, -1) for image in theirs]), 0
    for old in read_outcomes(folder):
        if old.cell not in manifest["asked"].get(old.target, ()):
            continue
        index, cell = places[old.index], manifest["cells"][old.cell]
        keep = (index >= 0) & store.missing(old.target, old.cell)[index]
        if (label := labels[old.target]) is not None:
            keep &= label[index] == old.columns["label"]
        has = {"top1": has_top1(cell), "hit": cell["targeted"], "passes": cell["norm"]}
        columns = {name: rows[keep] for name, rows in old.columns.items() if has.get(name, True)}
        store.record(Outcomes(old.target, old.cell, index[keep], columns))
        count += int(keep.sum())
    store.flush()
    return count
