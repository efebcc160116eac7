"""RobustBench's data sets, and which of their images its boards use."""

from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from robustvit.data.image_set import ImageSet
from robustvit.data.labels.classes import imagenet_classes, is_placeholder
from robustvit.utils.files import digest

BOARD_IMAGES = {"cifar10": 10_000, "cifar100": 10_000, "imagenet": 5_000}
# Of the sorted names of the board's ImageNet images, without their folders and suffixes.
IMAGENET_DIGEST = "779f2a5f45241863"
# A few classes that tell CIFAR from other sets of its shape.
TELLING_CLASSES = {"cifar10": {"frog", "ship", "truck"}, "cifar100": {"otter", "tulip", "wardrobe"}}
FIRST_CIFAR10_LABELS = [3, 8, 8, 0, 6, 6, 1, 6, 3, 1]


def are_the_boards_imagenet(names: Iterable[str]) -> bool:
    return digest(sorted(Path(name).stem for name in names)).startswith(IMAGENET_DIGEST)


def imagenet_list() -> list[str] | None:
    """The stems of the board's images in its order, if robustbench is installed."""
    if not (spec := find_spec("robustbench")) or not spec.origin:
        return None
    path = Path(spec.origin).parent / "helper_files" / "imagenet_test_image_ids.txt"
    return [Path(line).stem for line in path.read_text().split()] if path.is_file() else None


def is_unnamed(images: ImageSet) -> bool:
    return is_placeholder(images.classes) or all(map(str.isdecimal, images.classes))


def starts_like_cifar10(images: ImageSet) -> bool:
    first = images.targets[: len(FIRST_CIFAR10_LABELS)]
    return [images.classes[at] for at in first] == list(map(str, FIRST_CIFAR10_LABELS))


def data_set_of(images: ImageSet, shape: tuple[int, ...]) -> str | None:
    """The board's name for these images, whose usual channels, height and width are `shape`."""
    if Path(images.names[0]).name.startswith("ILSVRC2012_") or (
        set(images.classes) <= set(imagenet_classes()) and min(shape[1:]) > 64
    ):
        return "imagenet"
    name = "cifar10" if len(images.classes) <= 10 else "cifar100"
    is_cifar = is_unnamed(images) or TELLING_CLASSES[name] <= {c.lower() for c in images.classes}
    return name if shape == (3, 32, 32) and len(images.classes) <= 100 and is_cifar else None
