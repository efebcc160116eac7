"""Any torch Dataset of (image, label) pairs, or a DataLoader of them."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

from robustvit.data.arrays import class_labels, unit_range
from robustvit.data.image_files import FileReader
from robustvit.data.image_set import ImageSet, Raw, Splits
from robustvit.data.readers.base import READERS, DataSpec, Reader
from robustvit.errors import RobustvitError
from robustvit.utils.facts import Fact

PLAIN_TRANSFORMS = (
    *("Compose", "Resize", "CenterCrop", "Grayscale"),
    *("ToTensor", "PILToTensor", "ToImage", "ToDtype"),
)


@READERS.register
class TorchDataset(Reader):
    name, priority = "dataset", 0

    @classmethod
    def claims(cls, spec: DataSpec) -> bool:
        return spec.path is None

    def splits(self) -> Splits:
        return {"all": partial(_open, self.spec.data)}


@dataclass(frozen=True)
class _ItemReader:
    dataset: Any

    def __call__(self, index: int) -> Raw:
        image = _pair(self.dataset[index])[0]
        if isinstance(image, Image.Image):
            return image
        if not isinstance(image, Tensor | np.ndarray):
            raise RobustvitError(
                f"image {index} is a {type(image).__name__}, not a tensor or a picture"
            )
        if image.dtype == np.uint8 and (image.ndim == 2 or image.shape[2] in (3, 4)):
            return image  # laid out as a picture
        image = torch.as_tensor(image).detach().cpu()
        image = image / 255 if image.dtype == torch.uint8 else image.float()
        if image.ndim != 3:
            raise RobustvitError(f"image {index} has shape {tuple(image.shape)}, not C×H×W")
        return unit_range(image, index)


def _dataset_of(loader: Any) -> Any:
    """The pairs that it yields. Where its dataset shows them, they are read only when needed."""
    is_usual = loader.collate_fn is default_collate and type(loader.batch_sampler) is BatchSampler
    if not is_usual or isinstance(loader.dataset, IterableDataset):
        return _paired(list(loader))
    sampler = loader.batch_sampler.sampler
    is_shuffled = type(sampler) is RandomSampler and not sampler.replacement
    if (is_shuffled or type(sampler) is SequentialSampler) and len(sampler) == len(loader.dataset):
        return loader.dataset
    return Subset(loader.dataset, sorted(set(map(int, sampler))))


def _paired(given: Any) -> Any:
    """Pairs, also from a list of images beside a list of labels, or from a list of batches."""
    first = _pair(given[0])
    if len(given) == 2 and isinstance(first, list) and _is_image(first[-1]):
        if len(first) != len(given[1]):
            raise RobustvitError(f"there are {len(first):,} images, but {len(given[1]):,} labels")
        return list(zip(*given, strict=True))
    if isinstance(first, list | tuple) and getattr(first[0], "ndim", 0) == 4:
        return [pair for batch in given for pair in zip(*_pair(batch)[:2], strict=True)]
    return given


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) in (2, 3)


def _open(dataset: Any) -> ImageSet:
    if isinstance(dataset, ImageSet):
        return dataset
    source = type(dataset).__name__
    try:
        dataset = _paired(dataset) if isinstance(dataset, list | tuple) and dataset else dataset
        if isinstance(dataset, DataLoader):
            dataset = _dataset_of(dataset)
        if isinstance(dataset, IterableDataset):
            dataset = list(dataset)  # images are read more than once
        targets = np.array(_labels(dataset), dtype=np.int64)
    except (TypeError, KeyError) as error:
        problem = (
            "data must be a path, a name, (x, y), or a Dataset of (image, integer label) pairs"
        )
        raise RobustvitError(f"{problem} ({type(error).__name__}: {error})") from error
    if len(targets) == 0 or targets.min() < 0:
        raise RobustvitError("the Dataset is empty, or has negative labels")
    classes = _class_names(dataset)
    if len(classes) <= targets.max():
        classes = tuple(f"#{index}" for index in range(targets.max() + 1))
    names = [str(index) for index in range(len(targets))]
    reader, is_safe = _ItemReader(dataset), _is_thread_safe(dataset)
    files = _files(dataset)
    return ImageSet(
        source,
        names,
        classes,
        targets,
        reader,
        numbered=True,
        facts=(Fact("a Dataset", "stated"),),
        thread_safe=is_safe,
        originals=FileReader(Path(), files) if files else None,
    )


def _files(dataset: Any) -> list[str]:
    if type(dataset) is Subset and (files := _files(dataset.dataset)):
        return [files[at] for at in dataset.indices]
    return [path for path, _ in dataset.samples] if type(dataset) is ImageFolder else []


def _is_thread_safe(dataset: Any) -> bool:
    """torchvision's own folder reader, with its own transforms that draw no random numbers."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if type(dataset) is not ImageFolder or dataset.loader is not default_loader:
        return False
    steps = getattr(dataset.transform, "transforms", [dataset.transform])
    return dataset.target_transform is None and all(
        type(step).__module__.startswith("torchvision.") and type(step).__name__ in PLAIN_TRANSFORMS
        for step in ([] if dataset.transform is None else [dataset.transform, *steps])
    )


def _pair(item: Any) -> Any:
    if isinstance(item, Mapping):  # Hugging Face's rows
        image = next((item[k] for k in ("image", "img", "pixel_values") if k in item), None)
        return image, item["labels" if "labels" in item else "label"]
    return item


def _labels(dataset: Any) -> list[int]:
    if type(dataset) is Subset and type(dataset.dataset) is ImageFolder:
        return np.array(_labels(dataset.dataset))[np.asarray(dataset.indices, int)].tolist()
    if type(dataset) is TensorDataset and len(dataset.tensors) > 1 and len(dataset):
        return class_labels("the Dataset", dataset.tensors[1], len(dataset)).tolist()
    if type(dataset) is ImageFolder and dataset.target_transform is None:
        return [label for _, label in dataset.samples]  # without decoding every image
    return [_class_index(_pair(dataset[index])[1]) for index in range(len(dataset))]


def _class_index(label: Any) -> int:
    if isinstance(label, Tensor | np.ndarray | list):  # with an extra axis, or one-hot
        row = label[None] if isinstance(label, Tensor) else [label]
        label = class_labels("the Dataset", row, 1)[0]
    return operator.index(label)


def _class_names(dataset: Any) -> tuple[str, ...]:
    """An ImageFolder of three synsets says 0, 1, 2. Its names tell what it means."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", ())
    relabelled = getattr(dataset, "target_transform", None) is not None
    return tuple(names) if not relabelled and all(isinstance(n, str) for n in names) else ()
