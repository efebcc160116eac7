"""Follow RobustBench's protocol: its images, in its order, at its budget."""

from collections.abc import Sequence
from pathlib import Path

from robustvit.config.options import EvaluationOptions
from robustvit.data.checking import checked, usual_shape
from robustvit.data.image_set import ImageSet
from robustvit.data.leaderboard import (
    BOARD_IMAGES,
    are_the_boards_imagenet,
    data_set_of,
    imagenet_list,
    is_unnamed,
    starts_like_cifar10,
)
from robustvit.data.source import DataSource
from robustvit.errors import RobustvitError
from robustvit.evaluation.prepare.images import Selection, given_or_own
from robustvit.models.classifier import Classifier
from robustvit.runs.manifest import BoardRecord

BUDGETS = {
    ("cifar10", "linf"): "8/255",
    ("cifar10", "l2"): "0.5",
    ("cifar100", "linf"): "8/255",
    ("imagenet", "linf"): "4/255",
}
# The board's default for ImageNet, Res256Crop224.
USUAL_RESIZING = {"crop_pct": 0.875, "crop_mode": "center", "interpolation": "bilinear"}
JPEG_START = b"\xff\xd8"


def board_selection(
    source: DataSource, norm: str, targets: Sequence[Classifier], options: EvaluationOptions
) -> tuple[Selection, BoardRecord]:
    """As on the board, `limit` takes the first images, and copies of training images stay in."""
    for option, value in (
        ("--eps", options.attacks.eps),
        ("--restrict-classes", options.restrict_classes),
    ):
        if value:
            raise RobustvitError(
                f"RobustBench's protocol has no {option}; use --suite autoattack-official"
            )
    source = given_or_own(source, targets)
    images = source.open(options.images.split)
    if (name := data_set_of(images, usual_shape(images.sample(32, seed=0)))) is None:
        raise RobustvitError(
            f"{images.source} is not CIFAR-10, CIFAR-100 or ImageNet, which are all that "
            "RobustBench has; for other data, use --suite autoattack-official --eps"
        )
    if (name, norm) not in BUDGETS:
        raise RobustvitError(f"RobustBench has no L2 board for {name}")
    if images.split == "train":
        raise RobustvitError("RobustBench scores the test images, and these are the training split")
    order = _imagenet_order(images) if name == "imagenet" else list(range(len(images)))
    chosen = checked(images.subset(order[: options.images.limit]), options.images.skip_unreadable)
    departures = []
    if (count := len(chosen)) != BOARD_IMAGES[name] or (count := len(order)) != BOARD_IMAGES[name]:
        departures.append(f"{count:,} images in place of the board's {BOARD_IMAGES[name]:,}")
    if (
        name != "imagenet"
        and isinstance(first := chosen.read(0), bytes)
        and first.startswith(JPEG_START)
    ):
        departures.append("JPEG copies of the images")
    if name != "imagenet" and is_unnamed(images) and not starts_like_cifar10(images):
        departures.append(f"images without class names, which may not be {name}'s test set")
    board = BoardRecord(
        dataset=name, norm=norm, eps=BUDGETS[name, norm], cell="", departures=departures
    )
    return Selection(source, images.subset(order), chosen), board


def _imagenet_order(images: ImageSet) -> list[int]:
    """The places of the board's images among `images`."""
    place = {Path(name).stem: at for at, name in enumerate(images.names)}
    if (listed := imagenet_list()) is None:
        if are_the_boards_imagenet(images.names):
            return list(range(len(images)))
        raise RobustvitError(
            "RobustBench uses 5,000 of ImageNet's validation images; give its "
            "imagenet_test_image_ids.txt as --labels, or `pip install --no-deps robustbench`"
        )
    if not (order := [place[stem] for stem in listed if stem in place]):
        raise RobustvitError(
            f"{images.source} has none of RobustBench's images, such as {listed[0]}.JPEG"
        )
    return order


def with_boards_preprocessing(target: Classifier, board: BoardRecord) -> Classifier:
    """The board lets a model keep its own. One that has none gets the board's default."""
    if board["dataset"] != "imagenet" or not target.is_plain_module:
        return target
    changes = {k: v for k, v in USUAL_RESIZING.items() if target.origin(k) == "assumed"}
    return target.stating(changes)


def check_outputs(name: str, outputs: int, board: BoardRecord) -> None:
    if outputs != (
        expected := {"cifar10": 10, "cifar100": 100, "imagenet": 1000}[board["dataset"]]
    ):
        raise RobustvitError(
            f"{name} has {outputs} outputs, and the {board['dataset']} board needs {expected}"
        )
