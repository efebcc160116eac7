"""Training batches as a pure function of the seed and the step.

Each image's augmentation is seeded by its place in the run, so a resume, the number of ranks
and the size of a micro-batch change no pixel.
"""

import shutil
import signal
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from robustvit.attacks.randomness import key_of
from robustvit.config.preprocessing import Preprocessing
from robustvit.config.recipe import Recipe
from robustvit.data.image_set import ImageSet
from robustvit.data.stream import load_pixels
from robustvit.errors import RobustvitError

SHARED_MEMORY, SPARE_SHARED_BYTES = Path("/dev/shm"), 32 << 20


@dataclass(frozen=True)
class Batch:
    x: Tensor  # on the [0,1] scale
    label: Tensor  # before mixing
    target: Tensor  # class probabilities, mixed and smoothed
    key: Tensor

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor) -> "Batch":
        return Batch(*(values[rows] for values in vars(self).values()))

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(values.to(device, non_blocking=True) for values in vars(self).values()))

    def pin_memory(self) -> "Batch":
        return Batch(*(values.pin_memory() for values in vars(self).values()))


class _Piped:
    """A batch that reaches the trainer through the worker's pipe, and arrives as a Batch."""

    def __init__(self, batch: Batch) -> None:
        self.arrays = tuple(values.numpy() for values in vars(batch).values())

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_arrays, self.arrays


def _from_arrays(*arrays: np.ndarray) -> Batch:
    return Batch(*map(torch.from_numpy, arrays))


def _for_sending(batch: Batch) -> Batch | _Piped:
    """In shared memory if that has room, as it often has not in a container.

    Left to the loader, a failure there would be in a background thread, and the trainer would hang.
    """
    needed = sum(values.nbytes for values in vars(batch).values()) + SPARE_SHARED_BYTES
    if not SHARED_MEMORY.is_dir() or shutil.disk_usage(SHARED_MEMORY).free > needed:
        with suppress(RuntimeError):  # another worker may have been quicker
            return Batch(*(values.share_memory_() for values in vars(batch).values()))
    return _Piped(batch)


def join(batches: list[Batch]) -> Batch:
    return Batch(*map(torch.cat, zip(*(vars(batch).values() for batch in batches), strict=True)))


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int, repeats: int) -> np.ndarray:
    # Repeated augmentation shows a third of the images three times, in an epoch as long as ever.
    return np.random.default_rng([seed, epoch]).permutation(count).repeat(repeats)[:count]


class BatchLoader(Dataset, ABC):
    """Item `(step, units)` is one micro-batch. A unit is the images that are mixed together."""

    # Every image, decoded once, after `load_into_memory` has found that they fit.
    cached: Tensor | None = None
    fits_in_memory = False

    def __init__(self, images: ImageSet, shape: Preprocessing, recipe: Recipe, seed: int) -> None:
        self.images, self.shape, self.recipe, self.seed = images, shape, recipe, seed
        self.units = min(recipe.optimization.batch_size, len(images)) // recipe.batch_multiple
        if not self.units:
            raise RobustvitError(f"{images.source} has too few images to train on")
        self.size = self.units * recipe.batch_multiple
        self.steps_per_epoch = len(images) // self.size
        settings = recipe.optimization
        stated = settings.steps or (settings.epochs or 0) * self.steps_per_epoch
        self.steps = max(stated, settings.min_steps or 0)
        # A run that `min_steps` lengthens is not validated more often for that.
        self.validate_every = settings.validate_every or self.steps_per_epoch * self.steps // stated

    def load_into_memory(self, device: torch.device) -> None:
        """Keep every image on `device`, if they fit. `batch` then augments them there."""
        if self.fits_in_memory and self.cached is None:
            self.cached = load_pixels(self.images, np.arange(len(self.images)), self.shape).to(
                device
            )

    @abstractmethod
    def batch(self, step: int, units: np.ndarray) -> Batch: ...

    def __getitem__(self, item: tuple[int, np.ndarray]) -> Batch | _Piped | RobustvitError:
        try:
            batch = self.batch(*item)
        except RobustvitError as error:  # raised from a worker, it would arrive as a traceback
            return error
        return _for_sending(batch) if get_worker_info() else batch

    def drawn(self, step: int, slots: np.ndarray) -> tuple[np.ndarray, Tensor]:
        """The images in those slots of the step's batch, and a key for each one's random draws."""
        epoch, within = divmod(step, self.steps_per_epoch)
        order = _epoch_order(self.seed, epoch, len(self.images), self.recipe.augmentation.repeats)
        key = torch.tensor([key_of(self.seed, step, slot) for slot in slots.tolist()])
        return order[within * self.size + slots], key

    def micro_batches(self, rank: int, world: int, max_images: int) -> list[np.ndarray]:
        """This rank's units of every step, in parts that fit in memory."""
        if self.units < world:
            raise RobustvitError(f"a batch of {self.size} cannot be shared among {world} ranks")
        mine = np.array_split(np.arange(self.units), world)[rank]
        max_units = max(max_images // self.recipe.batch_multiple, 1)
        return np.array_split(mine, -(-len(mine) // max_units))

    def stream(
        self, steps: range, parts: list[np.ndarray], workers: int, pin: bool
    ) -> Generator[Batch, None, None]:
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=((step, units) for step in steps for units in parts),
            num_workers=workers,
            pin_memory=pin,
            worker_init_fn=_leave_signals_to_the_trainer,
        )
        for batch in loader:
            if isinstance(batch, RobustvitError):
                raise batch
            yield batch


def _leave_signals_to_the_trainer(worker: int) -> None:
    # Slurm signals every process. The trainer needs its workers until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
