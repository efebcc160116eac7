"""Read every image once before any work: to find the unreadable ones, and to know them again."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import PIL
from torch import Tensor

from robustvit import __version__
from robustvit.data.decoding import decode
from robustvit.data.image_set import Images, ImageSet, Raw, Unreadable
from robustvit.data.stream import each_image
from robustvit.devices import rank_and_world
from robustvit.errors import RobustvitError, some_of
from robustvit.files import cache_folder, digest, write_text

MOST_NAMED = 20
BLOCK = 256


def content_hash(raw: Raw) -> int:
    content = raw if isinstance(raw, bytes) else np.asarray(raw).tobytes()
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def content_hashes(images: ImageSet) -> np.ndarray:
    """64 bits for each image, and 0 for a file that does not open. Nothing is decoded."""
    if images.hashes is not None:
        return images.hashes
    found = each_image(images, lambda _, raw: content_hash(raw), range(len(images)))
    return np.array([0 if isinstance(value, Unreadable) else value for value in found], np.int64)


def checked(
    images: Images, skip_unreadable: bool = False, examine: Callable[[int, Raw], int] | None = None
) -> Images:
    """The images with their hashes. Unreadable ones are an error, or are left out by name.

    `examine` takes the place of the usual check of one image, and returns its hash.
    """
    if images.hashes is not None:
        return images

    def check(index: int, raw: Raw) -> int:
        if not isinstance(raw, Tensor):
            decode(raw, images.names[index], draft=True)
        return content_hash(raw)

    if examine is None and rank_and_world()[1] > 1:
        found = _checked_among_ranks(images, check)
    else:
        found = list(each_image(images, examine or check, range(len(images))))
    faults = {at: value for at, value in enumerate(found) if isinstance(value, Unreadable)}
    if faults and (not skip_unreadable or len(faults) == len(images)):
        raise RobustvitError(
            f"{len(faults):,} of {len(images):,} images of {images.source} cannot be used: "
            f"{some_of(faults.values(), MOST_NAMED)}. Mend or remove them, or add --skip-unreadable"
        )
    if faults:
        names = some_of((images.names[at] for at in faults), MOST_NAMED)
        note = f"Left out: {len(faults):,} unreadable images ({names})."
        images = images.subset(set(range(len(images))) - faults.keys()).noting(note)
    return replace(images, hashes=np.array([v for v in found if isinstance(v, int)], np.int64))


def _checked_among_ranks(
    images: ImageSet, check: Callable[[int, Raw], int]
) -> list[int | Unreadable]:
    """Every rank hashes every image, but only the first to reach a block decodes it.

    A sound block leaves a mark that is named by its content, so no rank waits for an absent one.
    """
    rank, world = rank_and_world()
    found: list[int | Unreadable] = content_hashes(images).tolist()
    starts, folder = range(0, len(images), BLOCK), cache_folder() / "checked"
    for start in np.roll(starts, -rank * len(starts) // world).tolist():
        block = slice(start, start + BLOCK)
        mark = folder / digest(found[block], __version__, PIL.__version__)[:32]
        if mark.exists():
            continue
        hashes, found[block] = found[block], each_image(images, check, range(len(images))[block])
        if found[block] == hashes:
            with suppress(RobustvitError):  # without a cache, each rank checks for itself
                write_text(mark, "")
    return found


def identities(images: ImageSet) -> list[tuple[str, str, int]]:
    """Each image's name, class and hash."""
    return list(zip(images.names, images.labels, content_hashes(images).tolist(), strict=True))


def fingerprint(images: ImageSet) -> str:
    """A hash of names, labels and contents."""
    return digest(images.names, images.labels, content_hashes(checked(images)).tolist())
