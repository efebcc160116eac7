"""Carry outcomes over from a run on other images, for the images that both runs have."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robustvit.errors import RobustvitError
from robustvit.files import as_utf8, replacing
from robustvit.results.manifest import Manifest, conflict, is_labelled, read_manifest
from robustvit.results.outcomes import Ledger, Outcomes, read_outcomes

IMAGE_LIST, COLUMNS = "images.parquet", ["image", "class", "hash"]
Identities = Sequence[tuple[str, str, int]]
# Left in a folder whose images became unreadable while it ran.
UNREADABLE_LIST = "unreadable.txt"


def _as_stored(images: Identities) -> Identities:
    return [(as_utf8(name), as_utf8(label), content) for name, label, content in images]


def write_image_list(folder: Path, images: Identities) -> None:
    table = pa.table(list(zip(*_as_stored(images), strict=True)), names=COLUMNS)
    with replacing(folder / IMAGE_LIST) as stream:
        pq.write_table(table, stream, write_page_checksum=True)


def obstacle(folder: Path, manifest: Manifest) -> str | None:
    """Why the folder's outcomes are not this run's, even for the same image."""

    def whatever_the_images(run: Manifest) -> Manifest:
        models = {
            role: {name: model | {"labels": model.get("kept")} for name, model in run[role].items()}
            for role in ("targets", "surrogates")
        }
        return run | models | {"data": run["data"] | {"fingerprint": is_labelled(run)}}

    old = read_manifest(folder)
    if not (folder / IMAGE_LIST).is_file():
        return f"no {IMAGE_LIST}; its own command, run again, writes that"
    for role in ("targets", "surrogates"):
        for name in old[role].keys() & manifest[role].keys():
            then, now = (run[role][name].get("output_of", {}) for run in (old, manifest))
            if not then or any(then.get(label, output) != output for label, output in now.items()):
                return f"another order of classes for {name}"
    return conflict(whatever_the_images(old), whatever_the_images(manifest))


def carry_over(
    folder: Path,
    ledger: Ledger,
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
        keep = (index >= 0) & ledger.missing(old.target, old.cell)[index]
        if (label := labels[old.target]) is not None:
            keep &= label[index] == old.columns["label"]
        has = {"top1": cell["surrogate"], "hit": cell["targeted"], "passes": cell["norm"]}
        columns = {name: rows[keep] for name, rows in old.columns.items() if has.get(name, True)}
        ledger.record(Outcomes(old.target, old.cell, index[keep], columns))
        count += int(keep.sum())
    ledger.flush()
    return count
