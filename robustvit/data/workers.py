"""Do the same work on many images in forked processes, which Python's lock does not slow down."""

import gc
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from robustvit.errors import RobustvitError
from robustvit.utils.cluster import usable_cores

T = TypeVar("T")
# With fewer, threads do as well: starting a process costs as much as decoding many images.
MIN_CORES, MIN_IMAGES_A_WORKER, MIN_SMALL_IMAGES_A_WORKER = 4, 64, 1024
MAX_WORKERS = 16
BLOCK = 16


def workers_for(count: int, are_large: bool) -> int:
    """How many processes are worth starting for `count` images, which may be none."""
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    share = MIN_IMAGES_A_WORKER if are_large else MIN_SMALL_IMAGES_A_WORKER
    workers = min(usable_cores() - 1, count // share, MAX_WORKERS)
    return workers if can_fork and workers >= MIN_CORES - 1 else 0


class _Blocks(Dataset):
    def __init__(self, work: Callable[[int], object]) -> None:
        self.work = work

    def __getitem__(self, block: Sequence[int]) -> list[object] | RobustvitError:
        try:
            return list(map(self.work, block))
        except RobustvitError as error:  # raised from a worker, it would arrive as a traceback
            return error


def in_processes(work: Callable[[int], T], indices: Sequence[int], workers: int) -> Iterator[T]:
    """`work(index)` for each index, in order. Its results have to be picklable."""
    loader = DataLoader(
        _Blocks(work),
        batch_size=None,
        sampler=[indices[start : start + BLOCK] for start in range(0, len(indices), BLOCK)],
        collate_fn=lambda block: block,
        num_workers=workers,
        multiprocessing_context="fork",
        # A child that collected the parent's CUDA tensors would crash.
        worker_init_fn=lambda _: gc.freeze(),
        generator=torch.Generator(),  # it would otherwise draw from the caller's
    )
    for block in loader:
        if isinstance(block, RobustvitError):
            raise block
        yield from block
