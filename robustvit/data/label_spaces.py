"""Match the classes that data names to a model's outputs, or say why they do not match."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np
from timm.data import ImageNetInfo

from robustvit.data.image_set import ImageSet
from robustvit.errors import RobustvitError, some_of


@cache
def imagenet_classes() -> tuple[str, ...]:
    return tuple(ImageNetInfo().label_names())


def is_placeholder(classes: Sequence[str]) -> bool:
    """`#0`, `#1`, … stand for classes of which only the number is known."""
    return all(name == f"#{index}" for index, name in enumerate(classes))


def placeholders(count: int) -> tuple[str, ...]:
    return tuple(f"#{index}" for index in range(count))


def model_labels(images: ImageSet, classes: tuple[str, ...], model: str) -> np.ndarray:
    """For each image, the index of its class among the model's outputs."""
    present = [images.classes[index] for index in np.unique(images.targets)]
    index_of = _match(images, present, classes, model)
    return np.array([index_of.get(name, -1) for name in images.classes])[images.targets]


def _match(
    images: ImageSet, present: list[str], classes: tuple[str, ...], model: str
) -> dict[str, int]:
    exact = {name: index for index, name in enumerate(classes)}
    loose = _spellings(classes)
    candidates = {n: {exact[n]} if n in exact else loose.get(_plain(n), set()) for n in present}
    distinct_names = len(set(images.classes)) == len(images.classes)
    if distinct_names and all(len(found) == 1 for found in candidates.values()):
        return {name: found.pop() for name, found in candidates.items()}

    has_own_numbers = all(name.isdecimal() for name in classes)
    if all(name.isdecimal() for name in present) and not has_own_numbers:
        return _by_number(images, present, len(classes), model)
    same_count = len(images.classes) == len(classes)
    by_position = (
        (is_placeholder(images.classes) and len(images.classes) <= len(classes))
        or (
            is_placeholder(classes)
            and (same_count or (images.numbered and len(images.classes) < len(classes)))
        )
        or (images.numbered and same_count and classes == imagenet_classes())
    )
    if by_position:
        # Without a numbering of its own, a folder is numbered as torchvision's ImageFolder does.
        order = images.classes if images.numbered else sorted(images.classes)
        return {name: index for index, name in enumerate(order)}

    if vague := [name for name, found in candidates.items() if len(found) > 1]:
        meanings = some_of(classes[index] for index in sorted(candidates[vague[0]]))
        raise RobustvitError(f"the class name {vague[0]} could mean {meanings}; use one of those")
    unknown = some_of(name for name, found in candidates.items() if not found)
    known = "ImageNet's" if classes == imagenet_classes() else some_of(classes)
    hint = "; --classes FILE names them" if is_placeholder(classes) else ""
    raise RobustvitError(
        f"{model} does not know these classes of {images.source}: {unknown}. "
        f"Its {len(classes)} classes are {known}{hint}"
    )


def _by_number(images: ImageSet, present: list[str], count: int, model: str) -> dict[str, int]:
    numbers = [int(name) for name in images.classes if name.isdecimal()]
    base = images.label_base
    if base is None and 0 not in numbers and max(numbers) < count:
        raise RobustvitError(
            f"the labels of {images.source} run from {min(numbers)} to {max(numbers)}, so they "
            "could count from 0 or from 1; say which with --label-base"
        )
    if base is None:
        base = 0 if 0 in numbers else 1
    if outside := [name for name in present if not 0 <= int(name) - base < count]:
        raise RobustvitError(
            f"{model} has classes {base} to {count - 1 + base}, but {images.source} "
            f"has labels {some_of(outside)}"
        )
    return {name: int(name) - base for name in present}


@cache
def _spellings(classes: tuple[str, ...]) -> dict[str, set[int]]:
    """Each class under its own name and, for a synset, under its English ones."""
    english = ImageNetInfo().label_descriptions(as_dict=True)
    spellings = defaultdict(set)
    for index, name in enumerate(classes):
        words = english.get(name, name)
        for spelling in (name, words, *(words.split(",") if name in english else ())):
            spellings[_plain(spelling)].add(index)
    return dict(spellings)


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name.casefold()).strip()
