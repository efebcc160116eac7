"""Training windows: scaled, cropped, flipped and tinted as Segmenter's are."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision import transforms
from torchvision.transforms.functional import pil_to_tensor

from robustvit.config.preprocessing import Preprocessing
from robustvit.config.recipe import Recipe
from robustvit.segmentation.annotated import IGNORED, AnnotatedImages
from robustvit.segmentation.windows import scaled
from robustvit.training.loader import Batch, BatchLoader

SCALES, LONGEST_SIDE_IN_WINDOWS = (0.5, 2.0), 4
MAX_SHARE_OF_ONE_CLASS, CROP_TRIES = 0.75, 10
TINTS = {"brightness": 0.125, "contrast": 0.5, "saturation": 0.5, "hue": 0.1}


class Crops(BatchLoader):
    """A batch's `label` holds a class for each pixel."""

    images: AnnotatedImages

    def __init__(
        self, images: AnnotatedImages, shape: Preprocessing, recipe: Recipe, seed: int
    ) -> None:
        super().__init__(images, shape, recipe, seed)
        self.tint = transforms.Compose(
            [transforms.RandomApply([transforms.ColorJitter(**{k: v})]) for k, v in TINTS.items()]
        )

    def batch(self, step: int, units: np.ndarray) -> Batch:
        rows, key = self.drawn(step, units)
        x, label = map(torch.stack, zip(*map(self._crop, rows, key.tolist()), strict=True))
        return Batch(x, label, torch.empty(len(x), 0), key)

    def _crop(self, row: int, key: int) -> tuple[Tensor, Tensor]:
        (picture, truth), window = self.images.example(row), self.shape.size[0]
        random, augments = np.random.default_rng(key), self.recipe.augmentation.augment == "crop"
        factor = window / min(picture.size)
        if augments:
            factor = min(factor, LONGEST_SIDE_IN_WINDOWS * window / max(picture.size))
            factor *= random.uniform(*SCALES)
        picture = scaled(picture, factor, self.shape.channels)
        truth = np.array(Image.fromarray(truth).resize(picture.size, Image.Resampling.NEAREST))

        for _ in range(CROP_TRIES if augments else 1):
            top, left = (int(random.integers(max(side - window, 0) + 1)) for side in truth.shape)
            part = truth[top : top + window, left : left + window]
            counts = np.bincount(part[part != IGNORED], minlength=1)
            if counts.max() < MAX_SHARE_OF_ONE_CLASS * counts.sum():
                break
        picture = picture.crop((left, top, left + part.shape[1], top + part.shape[0]))
        if augments:
            torch.default_generator.manual_seed(key)
            picture = self.tint(picture)
        x, label = pil_to_tensor(picture) / 255, torch.from_numpy(part)
        if self.recipe.augmentation.flip and random.random() < 0.5:
            x, label = x.flip(2), label.flip(1)

        # Padding is the mean colour, which is 0 once normalised.
        padding = (0, window - part.shape[1], 0, window - part.shape[0])
        mean = torch.tensor(self.shape.mean).view(-1, 1, 1)
        return F.pad(x - mean, padding) + mean, F.pad(label, padding, value=IGNORED)
