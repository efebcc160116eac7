"""Read many images without holding them all."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robustvit.config.preprocessing import Preprocessing
from robustvit.data.image_set import ImageSet, Raw, Unreadable
from robustvit.data.transforms import as_floats, to_input
from robustvit.data.workers import in_processes, workers_for
from robustvit.utils.cluster import usable_cores

T = TypeVar("T")
# Threads repay their overhead only on images that take a while to decode.
MIN_BYTES_FOR_THREADS = 16_384
# The first images, whose mean size decides that.
SAMPLE = 8


def each_image(
    images: ImageSet, work: Callable[[int, Raw], T], indices: Sequence[int]
) -> Iterator[T | Unreadable]:
    """`work(index, what is stored there)` for each index, in parallel where that pays."""
    sizes: list[int] = []

    def read(index: int) -> Raw | Unreadable:
        raw = _attempt(images.read, index)
        if len(sizes) < SAMPLE and not isinstance(raw, Unreadable):
            sizes.append(_size(raw))
        return raw

    def finish(index: int, raw: Raw | Unreadable | None = None) -> T | Unreadable:
        raw = read(index) if raw is None else raw
        return raw if isinstance(raw, Unreadable) else _attempt(work, index, raw)

    yield from map(finish, indices[:SAMPLE])
    are_large = sum(sizes) >= SAMPLE * MIN_BYTES_FOR_THREADS
    if images.thread_safe and (workers := workers_for(len(indices), are_large)):
        yield from in_processes(finish, indices[SAMPLE:], workers)
        return
    if not are_large:
        yield from map(finish, indices[SAMPLE:])
        return
    with ThreadPoolExecutor(min(usable_cores(), 12)) as pool:
        for start in range(SAMPLE, len(indices), 64):
            part = indices[start : start + 64]
            # An unknown Dataset is read in order by this thread, and only decoded by the others.
            yield from pool.map(finish, part, *([] if images.thread_safe else [map(read, part)]))


def _attempt(work: Callable[..., T], *arguments: object) -> T | Unreadable:
    try:
        return work(*arguments)
    except Unreadable as error:
        return Unreadable(str(error))  # without the traceback, which holds the file's bytes


def _size(raw: Raw) -> int:
    if isinstance(raw, Image.Image):
        return raw.width * raw.height
    return len(raw) if isinstance(raw, bytes) else raw.nbytes


def _fitted(
    images: ImageSet, indices: np.ndarray, preprocessing: Preprocessing
) -> Iterator[tuple[int, np.ndarray | Unreadable]]:
    def fit(index: int, raw: Raw) -> np.ndarray:
        return to_input(raw, images.names[index], preprocessing).numpy()

    return zip(indices.tolist(), each_image(images, fit, indices.tolist()), strict=True)


def _stacked(
    fitted: Iterable[tuple[int, np.ndarray | Unreadable]],
    preprocessing: Preprocessing,
    passed_over: list[Unreadable] | None,
) -> tuple[np.ndarray, Tensor]:
    """In bytes, unless an image is stored as floats. numpy copies without torch's threads."""
    loaded, rows = [], []
    for index, image in fitted:
        if not isinstance(image, Unreadable):
            loaded.append(index)
            rows.append(image)
        elif passed_over is None:
            raise image
        else:
            passed_over.append(image)
    if any(row.dtype != np.uint8 for row in rows):
        rows = [as_floats(torch.from_numpy(row)).float().numpy() for row in rows]
    shape = (len(rows), preprocessing.channels, *preprocessing.size)
    pixels = np.array(rows, dtype=None if rows else np.uint8).reshape(shape)
    return np.array(loaded, dtype=np.int64), torch.from_numpy(pixels)


def load_pixels(images: ImageSet, indices: np.ndarray, preprocessing: Preprocessing) -> Tensor:
    return as_floats(_stacked(_fitted(images, indices, preprocessing), preprocessing, None)[1])


def chunks(
    images: ImageSet,
    indices: np.ndarray,
    preprocessing: Preprocessing,
    size: int,
    passed_over: list[Unreadable] | None = None,
    device: torch.device | None = None,
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Indices and pixels, `size` at a time. The next chunk is decoded while this one is used.

    An unreadable image is an error, unless there is a list `passed_over` to note it in.
    Pixels that are meant for a GPU `device` may be bytes, and go through `as_floats` there.
    """
    fitted = _fitted(images, indices, preprocessing)

    def load() -> tuple[np.ndarray, Tensor]:
        loaded, pixels = _stacked(islice(fitted, size), preprocessing, passed_over)
        return loaded, pixels if device and device.type == "cuda" else as_floats(pixels)

    with ThreadPoolExecutor(1) as pool:
        ahead = None
        for start in range(0, len(indices), size):
            chunk = ahead.result() if ahead else load()
            ahead = pool.submit(load) if start + size < len(indices) else None
            yield chunk
