"""Batches for classifiers: cropped or shifted, then mixed."""

import logging
import random

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import Mixup, create_transform
from timm.data.mixup import mixup_target
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from robustvit.attacks.randomness import key_of, uniform
from robustvit.config.preprocessing import Preprocessing
from robustvit.config.recipe import Recipe
from robustvit.data.decoding import decode
from robustvit.data.image_set import ImageSet
from robustvit.data.stream import load_pixels
from robustvit.errors import RobustvitError
from robustvit.training.loader import Batch, BatchLoader, join
from robustvit.training.splits import labels_for

log = logging.getLogger(__name__)
MAX_CACHED_VALUES = 1 << 28
MAX_UNREADABLE_IN_A_ROW = 10


class Batches(BatchLoader):
    def __init__(
        self,
        images: ImageSet,
        classes: tuple[str, ...],
        shape: Preprocessing,
        recipe: Recipe,
        seed: int,
    ) -> None:
        super().__init__(images, shape, recipe, seed)
        self.settings = recipe.augmentation
        self.labels, self.classes = labels_for(images, classes), max(len(classes), 1)
        is_small = len(images) * shape.values <= MAX_CACHED_VALUES
        self.fits_in_memory = is_small and self.settings.augment != "crop"
        self.mean, self.std = (torch.tensor(v).view(-1, 1, 1) for v in (shape.mean, shape.std))
        try:
            self.transform = create_transform(
                shape.size,
                is_training=True,
                scale=(self.settings.smallest_crop, 1.0),
                hflip=0.5 * self.settings.flip,
                color_jitter=None,
                auto_augment=self.settings.rand_augment,
                interpolation=shape.interpolation,
                mean=tuple(self.mean.expand(shape.channels, 1, 1).flatten().tolist()),
                std=tuple(self.std.expand(shape.channels, 1, 1).flatten().tolist()),
                re_prob=self.settings.erasing,
                re_mode="pixel",
            )
        except (AssertionError, ValueError, KeyError) as error:
            raise RobustvitError(
                f"rand_augment {self.settings.rand_augment} is not a timm policy"
            ) from error

    def batch(self, step: int, units: np.ndarray) -> Batch:
        return join([self._half(step, units, half) for half in range(self.recipe.halves)])

    def _half(self, step: int, units: np.ndarray, half: int) -> Batch:
        recipe = self.recipe
        per_unit = recipe.batch_multiple // recipe.halves
        # timm mixes the first image of a batch with the last, so partners are laid out that way.
        slots = np.concatenate([units, 2 * self.units - 1 - units[::-1]][:per_unit])
        rows, key = self.drawn(step, slots + half * self.units * per_unit)
        if self.settings.augment == "crop":
            pictures, readable = zip(*map(self._readable, rows), strict=True)
            x = torch.stack(list(map(self._cropped, pictures, key.tolist())))
            rows = np.array(readable)
        else:
            x = self._shifted(rows, key, step // self.steps_per_epoch)
        label, smoothing = torch.from_numpy(self.labels[rows]).to(x.device), recipe.loss.smoothing
        if not any(alphas := (self.settings.mixup, self.settings.cutmix)):
            return Batch(x, label, mixup_target(label, self.classes, 1.0, smoothing), key)
        np.random.seed(key_of(self.seed, step, "mix", half) % 2**32)
        x, target = Mixup(*alphas, label_smoothing=smoothing, num_classes=self.classes)(x, label)
        return Batch(x, label, target, key)

    def _readable(self, row: int) -> tuple[Image.Image, int]:
        """A set too large to check beforehand must not lose days of training to one bad file."""
        for neighbour in range(row, row + MAX_UNREADABLE_IN_A_ROW):
            at = neighbour % len(self.images)
            try:
                raw = self.images.read(at)
                if isinstance(raw, Tensor):
                    return to_pil_image(raw), at
                return decode(raw, self.images.names[at]), at
            except RobustvitError as error:
                log.warning("Passed over: %s.", error)
        raise RobustvitError(
            f"{MAX_UNREADABLE_IN_A_ROW} images in a row of {self.images.source} are unreadable"
        )

    def _cropped(self, picture: Image.Image, key: int) -> Tensor:
        random.seed(key)
        np.random.seed(key % 2**32)
        torch.default_generator.manual_seed(key)
        normalized = self.transform(picture.convert("L" if self.shape.channels == 1 else "RGB"))
        return normalized * self.std + self.mean  # erasing draws its noise in normalised units

    def _shifted(self, rows: np.ndarray, key: Tensor, epoch: int) -> Tensor:
        """Whole-batch flips, and shifts of up to `max_shift` of the side."""
        x = load_pixels(self.images, rows, self.shape) if self.cached is None else self.cached[rows]
        down, across, mirror = uniform(key, torch.full_like(key, 1 << 20), 3).to(x.device).T
        if self.settings.alternate_flips:  # each image once each way in any two epochs in a row
            turns = [key_of(self.seed, row) + epoch for row in rows.tolist()]
            mirror = torch.tensor([turn % 2 for turn in turns], device=x.device)
        if self.settings.flip:
            x = torch.where(mirror[:, None, None, None] < 0.5, x.flip(3), x)
        if self.settings.augment == "none":
            return x
        height, width = self.shape.size
        reach = int(min(height, width) * self.settings.max_shift)
        windows = F.pad(x, [reach] * 4, mode="reflect").unfold(2, height, 1).unfold(3, width, 1)
        top, left = ((draw * (2 * reach + 1)).long() for draw in (down, across))
        return windows[torch.arange(len(x), device=x.device), :, top, left]
