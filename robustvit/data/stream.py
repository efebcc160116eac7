"""Read many images without holding them all."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robustvit.data.image_set import ImageSet, Raw, Unreadable
from robustvit.data.preprocessing import Preprocessing
from robustvit.devices import usable_cores

T = TypeVar("T")
# Threads repay their overhead only on images that take a while to decode.
LEAST_BYTES_FOR_THREADS = 16_384
# The first images, whose mean size decides that.
SAMPLE = 8


def each_image(
    images: ImageSet, work: Callable[[int, Raw], T], indices: Sequence[int]
) -> Iterator[T | Unreadable]:
    """`work(index, what is stored there)` for each index, in threads if the images are large."""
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
    if sum(sizes) < SAMPLE * LEAST_BYTES_FOR_THREADS:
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


def _load(
    images: ImageSet,
    indices: np.ndarray,
    preprocessing: Preprocessing,
    passed_over: list[Unreadable] | None,
) -> tuple[np.ndarray, Tensor]:
    pixels = torch.empty(len(indices), preprocessing.channels, *preprocessing.size)
    rows = pixels.numpy()  # numpy copies without waking torch's threads

    def prepare(index: int, raw: Raw) -> Tensor:
        return preprocessing.pixels(raw, images.names[index])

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


def as_bytes(pixels: Tensor) -> Tensor:
    """A quarter of the size, if every value is one of a picture's 256 levels."""
    levels = torch.empty_like(pixels, dtype=torch.uint8)
    for floats, rounded in zip(pixels.numpy(), levels.numpy(), strict=True):
        rounded[...] = floats * 255 + 0.5
        if not np.array_equal(rounded / np.float32(255), floats):
            return pixels
    return levels


def uploaded(pixels: Tensor, device: torch.device) -> Tensor:
    """Floats in [0,1] on `device`, from floats or from bytes."""
    pixels = pixels.to(device, non_blocking=True)
    # By a plain number a GPU multiplies with the reciprocal, which differs in the last bit.
    return pixels if pixels.is_floating_point() else pixels / torch.full((), 255.0, device=device)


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
    Pixels that are meant for a GPU `device` have to go through `uploaded`.
    """

    def load(part: np.ndarray) -> tuple[np.ndarray, Tensor]:
        loaded, pixels = _load(images, part, preprocessing, passed_over)
        if device is None or device.type != "cuda":
            return loaded, pixels
        with torch.cuda.device(device):  # a new thread starts on the first GPU
            return loaded, as_bytes(pixels).pin_memory()

    parts = [indices[start : start + size] for start in range(0, len(indices), size)]
    with ThreadPoolExecutor(1) as pool:
        ahead = [pool.submit(load, part) for part in parts[:1]]
        for number in range(1, len(parts) + 1):
            chunk = ahead.pop().result()
            if number < len(parts):
                ahead.append(pool.submit(load, parts[number]))
            yield chunk
