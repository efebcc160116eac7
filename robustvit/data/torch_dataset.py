"""Any torch Dataset of (image, label) pairs."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset, Subset

from robustvit.data.image_set import ImageSet, Raw
from robustvit.errors import RobustvitError


@dataclass(frozen=True)
class DatasetReader:
    dataset: Any

    def __call__(self, index: int) -> Raw:
        image = self.dataset[index][0]
        if isinstance(image, Image.Image) or getattr(image, "dtype", None) == np.uint8:
            return image
        image = torch.as_tensor(image).detach().cpu()
        image = image / 255 if image.dtype == torch.uint8 else image.float()
        if image.ndim != 3:
            raise RobustvitError(f"image {index} has shape {tuple(image.shape)}, not C×H×W")
        if not (image.min() >= 0 and image.max() <= 1):
            raise RobustvitError(
                f"image {index} runs from {image.min():.3g} to {image.max():.3g}, outside the "
                "range [0,1]; leave normalisation to the model"
            )
        return image


def open_dataset(dataset: Any) -> ImageSet:
    source = type(dataset).__name__
    if isinstance(dataset, IterableDataset):
        dataset = list(dataset)  # images are read more than once
    try:
        targets = np.array([_label(dataset[i]) for i in range(len(dataset))], dtype=np.int64)
    except (TypeError, KeyError) as error:
        problem = "data must be a path, a name, or a Dataset of (image, integer label) pairs"
        raise RobustvitError(f"{problem}: {error}") from error
    if len(targets) == 0 or targets.min() < 0:
        raise RobustvitError("the Dataset is empty, or has negative labels")
    classes = _class_names(dataset)
    if len(classes) <= targets.max():
        classes = tuple(f"#{index}" for index in range(targets.max() + 1))
    names = [str(index) for index in range(len(targets))]
    reader = DatasetReader(dataset)
    return ImageSet(source, names, classes, targets, reader, numbered=True, thread_safe=False)


def _label(item: Any) -> int:
    return operator.index(item[1])


def _class_names(dataset: Any) -> tuple[str, ...]:
    """An ImageFolder of three synsets says 0, 1, 2. Its names tell what it means."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", ())
    relabelled = getattr(dataset, "target_transform", None) is not None
    return tuple(names) if not relabelled and all(isinstance(n, str) for n in names) else ()
