"""Read many images without holding them all."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from robustvit.data.image_set import ImageSet, Unreadable
from robustvit.data.preprocessing import Preprocessing
from robustvit.devices import usable_cores

T = TypeVar("T")
# Threads repay their overhead only on images that take a while to decode.
LEAST_BYTES_FOR_THREADS = 16_384


def each_image(
    images: ImageSet, work: Callable[[int], T], indices: Sequence[int]
) -> Iterator[T | Unreadable]:
    def attempt(index: int) -> T | Unreadable:
        try:
            return work(index)
        except Unreadable as error:
            return Unreadable(str(error))  # without the traceback, which holds the file's bytes

    first = None
    with suppress(Unreadable):
        first = images.read(indices[0]) if images.thread_safe else None
    if not (isinstance(first, bytes) and len(first) >= LEAST_BYTES_FOR_THREADS):
        yield from map(attempt, indices)
        return
    with ThreadPoolExecutor(min(usable_cores(), 12)) as pool:
        for start in range(0, len(indices), 256):
            yield from pool.map(attempt, indices[start : start + 256])


def _load(
    images: ImageSet,
    indices: np.ndarray,
    preprocessing: Preprocessing,
    passed_over: list[Unreadable] | None,
) -> tuple[np.ndarray, Tensor]:
    pixels = torch.empty(len(indices), preprocessing.channels, *preprocessing.size)
    rows = pixels.numpy()  # numpy copies without waking torch's threads

    def prepare(index: int) -> Tensor:
        return preprocessing.pixels(images.read(index), images.names[index])

    loaded: list[int] = []
    for index, image in zip(indices, each_image(images, prepare, indices.tolist()), strict=True):
        if not isinstance(image, Unreadable):
            rows[len(loaded)] = image.numpy()
            loaded.append(index)
        elif passed_over is None:
            raise image
        else:
            passed_over.append(image)
    return np.array(loaded, dtype=np.int64), pixels[: len(loaded)]


def load_pixels(images: ImageSet, indices: np.ndarray, preprocessing: Preprocessing) -> Tensor:
    return _load(images, indices, preprocessing, None)[1]


def chunks(
    images: ImageSet,
    indices: np.ndarray,
    preprocessing: Preprocessing,
    size: int,
    passed_over: list[Unreadable] | None = None,
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Indices and pixels, `size` at a time. The next chunk is decoded while this one is used.

    An unreadable image is an error, unless there is a list `passed_over` to note it in.
    """
    parts = [indices[start : start + size] for start in range(0, len(indices), size)]
    with ThreadPoolExecutor(1) as pool:
        ahead = [pool.submit(_load, images, part, preprocessing, passed_over) for part in parts[:1]]
        for number in range(1, len(parts) + 1):
            chunk = ahead.pop().result()
            if number < len(parts):
                ahead.append(pool.submit(_load, images, parts[number], preprocessing, passed_over))
            yield chunk
