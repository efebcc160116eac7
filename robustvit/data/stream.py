"""Read many images without holding them all."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from robustvit.data.decoding import decode
from robustvit.data.image_set import ImageSet
from robustvit.data.preprocessing import Preprocessing
from robustvit.devices import usable_cores
from robustvit.files import digest

T = TypeVar("T")
# Threads repay their overhead only on images that take a while to decode.
LEAST_BYTES_FOR_THREADS = 16_384


def _map(images: ImageSet, work: Callable[[int], T], indices: Sequence[int]) -> Iterator[T]:
    first = images.read(indices[0]) if images.thread_safe else None
    if not (isinstance(first, bytes) and len(first) >= LEAST_BYTES_FOR_THREADS):
        yield from map(work, indices)
        return
    with ThreadPoolExecutor(min(usable_cores(), 12)) as pool:
        for start in range(0, len(indices), 256):
            yield from pool.map(work, indices[start : start + 256])


def content_hashes(images: ImageSet, check: bool = False) -> np.ndarray:
    """64 bits for each image. With `check`, an unreadable one is an error."""

    def content(index: int) -> bytes:
        raw = images.read(index)
        if check and not isinstance(raw, Tensor):
            decode(raw, images.names[index], draft=True)
        return hashlib.sha256(
            raw if isinstance(raw, bytes) else np.asarray(raw).tobytes()
        ).digest()[:8]

    return np.frombuffer(b"".join(_map(images, content, range(len(images)))), dtype="<i8").copy()


def fingerprint(images: ImageSet, hashes: np.ndarray | None = None) -> str:
    """A hash of names, labels and contents. An unreadable image stops here, before any work."""
    if hashes is None:
        hashes = content_hashes(images, check=True)
    labels = [images.classes[target] for target in images.targets]
    return digest(images.names, labels, hashes.tolist())


def load_pixels(images: ImageSet, indices: np.ndarray, preprocessing: Preprocessing) -> Tensor:
    pixels = torch.empty(len(indices), preprocessing.channels, *preprocessing.size)
    rows = pixels.numpy()  # numpy copies without waking torch's threads

    def prepare(index: int) -> Tensor:
        return preprocessing.pixels(images.read(index), images.names[index])

    for row, image in enumerate(_map(images, prepare, indices.tolist())):
        rows[row] = image.numpy()
    return pixels


def chunks(
    images: ImageSet, indices: np.ndarray, preprocessing: Preprocessing, size: int
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Indices and pixels, `size` at a time. The next chunk is decoded while this one is used."""
    parts = [indices[start : start + size] for start in range(0, len(indices), size)]
    with ThreadPoolExecutor(1) as pool:
        ahead = [pool.submit(load_pixels, images, part, preprocessing) for part in parts[:1]]
        for number, part in enumerate(parts, 1):
            pixels = ahead.pop().result()
            if number < len(parts):
                ahead.append(pool.submit(load_pixels, images, parts[number], preprocessing))
            yield part, pixels
