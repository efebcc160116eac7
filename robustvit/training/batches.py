"""Training batches as a pure function of the seed and the step.

Each image's augmentation is seeded by its place in the run, so a resume, the number of ranks
and the size of a micro-batch change no pixel.
"""

import logging
import random
import signal
from collections.abc import Generator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import Mixup, create_transform
from timm.data.mixup import mixup_target
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.functional import to_pil_image

from robustvit.attacks.randomness import key_of, uniform
from robustvit.data.decoding import decode
from robustvit.data.image_set import ImageSet
from robustvit.data.preprocessing import Preprocessing
from robustvit.data.stream import load_pixels
from robustvit.errors import RobustvitError
from robustvit.training.recipe import Recipe
from robustvit.training.splits import labels_for

log = logging.getLogger(__name__)
MOST_CACHED_VALUES = 1 << 28
MOST_STAND_INS = 10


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


def join(batches: list[Batch]) -> Batch:
    return Batch(*map(torch.cat, zip(*(vars(batch).values() for batch in batches), strict=True)))


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int, repeats: int) -> np.ndarray:
    # Repeated augmentation shows a third of the images three times, in an epoch as long as ever.
    return np.random.default_rng([seed, epoch]).permutation(count).repeat(repeats)[:count]


class Batches(Dataset):
    """Item `(step, units)` is one micro-batch. A unit is the images that are mixed together."""

    def __init__(
        self,
        images: ImageSet,
        classes: tuple[str, ...],
        shape: Preprocessing,
        recipe: Recipe,
        seed: int,
    ) -> None:
        self.images, self.labels = images, labels_for(images, classes)
        self.classes = max(len(classes), 1)
        self.shape, self.recipe, self.seed = shape, recipe, seed
        self.units = min(recipe.batch_size, len(images)) // recipe.batch_multiple
        if not self.units:
            raise RobustvitError(f"{images.source} has too few images to train on")
        self.size = self.units * recipe.batch_multiple
        self.steps_per_epoch = len(images) // self.size
        self.steps = recipe.steps or (recipe.epochs or 0) * self.steps_per_epoch
        self.cached = None
        if recipe.augment != "crop" and len(images) * shape.values <= MOST_CACHED_VALUES:
            self.cached = load_pixels(images, np.arange(len(images)), shape)
        self.mean, self.std = (torch.tensor(v).view(-1, 1, 1) for v in (shape.mean, shape.std))
        try:
            self.transform = create_transform(
                shape.size,
                is_training=True,
                scale=(recipe.smallest_crop, 1.0),
                hflip=0.5 * recipe.flip,
                color_jitter=None,
                auto_augment=recipe.rand_augment,
                interpolation=shape.interpolation,
                mean=tuple(self.mean.expand(shape.channels, 1, 1).flatten().tolist()),
                std=tuple(self.std.expand(shape.channels, 1, 1).flatten().tolist()),
                re_prob=recipe.erasing,
                re_mode="pixel",
            )
        except (AssertionError, ValueError, KeyError) as error:
            raise RobustvitError(
                f"rand_augment {recipe.rand_augment} is not a timm policy"
            ) from error

    def __getitem__(self, item: tuple[int, np.ndarray]) -> Batch | RobustvitError:
        step, units = item
        try:
            return join([self._half(step, units, half) for half in range(self.recipe.halves)])
        except RobustvitError as error:  # raised from a worker, it would arrive as a traceback
            return error

    def _half(self, step: int, units: np.ndarray, half: int) -> Batch:
        recipe = self.recipe
        per_unit = recipe.batch_multiple // recipe.halves
        # timm mixes the first image of a batch with the last, so partners are laid out that way.
        slots = np.concatenate([units, 2 * self.units - 1 - units[::-1]][:per_unit])
        slots = slots + half * self.units * per_unit
        epoch, within = divmod(step, self.steps_per_epoch)
        order = _epoch_order(self.seed, epoch, len(self.images), recipe.repeats)
        rows = order[within * self.size + slots]
        key = torch.tensor([key_of(self.seed, step, slot) for slot in slots.tolist()])
        if recipe.augment == "crop":
            pictures, readable = zip(*map(self._readable, rows), strict=True)
            x, rows = (
                torch.stack(list(map(self._cropped, pictures, key.tolist()))),
                np.array(readable),
            )
        else:
            x = self._shifted(rows, key)
        label = torch.from_numpy(self.labels[rows])
        if not (recipe.mixup or recipe.cutmix):
            return Batch(x, label, mixup_target(label, self.classes, 1.0, recipe.smoothing), key)
        np.random.seed(key_of(self.seed, step, "mix", half) % 2**32)
        mixer = Mixup(
            recipe.mixup, recipe.cutmix, label_smoothing=recipe.smoothing, num_classes=self.classes
        )
        x, target = mixer(x, label)
        return Batch(x, label, target, key)

    def _readable(self, row: int) -> tuple[Image.Image, int]:
        """A set too large to check beforehand must not lose days of training to one bad file."""
        for stand_in in range(row, row + MOST_STAND_INS):
            at = stand_in % len(self.images)
            try:
                raw = self.images.read(at)
                return to_pil_image(raw) if isinstance(raw, Tensor) else decode(
                    raw, self.images.names[at]
                ), at
            except RobustvitError as error:
                log.warning("Passed over: %s.", error)
        raise RobustvitError(
            f"{MOST_STAND_INS} images in a row of {self.images.source} are unreadable"
        )

    def _cropped(self, picture: Image.Image, key: int) -> Tensor:
        random.seed(key)
        np.random.seed(key % 2**32)
        torch.default_generator.manual_seed(key)
        normalized = self.transform(picture.convert("L" if self.shape.channels == 1 else "RGB"))
        return normalized * self.std + self.mean  # erasing draws its noise in normalised units

    def _shifted(self, rows: np.ndarray, key: Tensor) -> Tensor:
        """Whole-batch flips, and shifts of up to an eighth of the side."""
        x = load_pixels(self.images, rows, self.shape) if self.cached is None else self.cached[rows]
        down, across, mirror = uniform(key, torch.full_like(key, 1 << 20), 3).T
        if self.recipe.flip:
            x = torch.where(mirror[:, None, None, None] < 0.5, x.flip(3), x)
        if self.recipe.augment == "none":
            return x
        height, width = self.shape.size
        reach = min(height, width) // 8
        windows = F.pad(x, [reach] * 4, mode="reflect").unfold(2, height, 1).unfold(3, width, 1)
        top, left = ((draw * (2 * reach + 1)).long() for draw in (down, across))
        return windows[torch.arange(len(x)), :, top, left]

    def micro_batches(self, rank: int, world: int, most_images: int) -> list[np.ndarray]:
        """This rank's units of every step, in parts that fit in memory."""
        if self.units < world:
            raise RobustvitError(f"a batch of {self.size} cannot be shared among {world} ranks")
        mine = np.array_split(np.arange(self.units), world)[rank]
        most_units = max(most_images // self.recipe.batch_multiple, 1)
        return np.array_split(mine, -(-len(mine) // most_units))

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
