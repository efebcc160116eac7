"""Clean top-1 and top-5 for several models on several sets (the paper's Table 1)."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from robustvit.data.image_set import ImageSet
from robustvit.data.sources import Source
from robustvit.devices import choose_device, measuring_on
from robustvit.engine.borrowing import borrowed
from robustvit.engine.runner import Runner
from robustvit.engine.scoring import top1_and_top5
from robustvit.errors import RobustvitError
from robustvit.evaluation.assumptions import at_chance, better_reading
from robustvit.evaluation.model_input import cropped, fitted_to_images
from robustvit.evaluation.record import account, model_notes
from robustvit.evaluation.subject import checked_sample, choose_images, overlap_notes
from robustvit.models.description import describe
from robustvit.models.loading import Model, load_all
from robustvit.progress import Advance, progress_bar

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Accuracy:
    target: str
    data: str
    n: int
    top1: float
    top5: float | None  # None when there are five classes or fewer
    notes: tuple[str, ...]


def clean_accuracies(
    models: Sequence[Model],
    sources: Sequence[Source],
    *,
    split: str | None = None,
    limit: int | None = None,
    skip_unreadable: bool = False,
    restrict_classes: bool = False,
    seed: int = 0,
    crop_pct: float | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    progress: bool = False,
    **description: Any,
) -> Iterator[Accuracy]:
    where = choose_device(device)
    crop = {} if crop_pct is None else {"crop_pct": crop_pct}
    loaded = load_all(models, describe(description))
    targets = [cropped(found, given, crop) for found, given in zip(loaded, models, strict=True)]
    available = [choose_images(source, split, targets) for source in sources]
    sets = [
        checked_sample(each, targets, split, limit, seed, skip_unreadable) for each in available
    ]
    for images in sets:
        log.info("%s", images.account)
    with progress_bar(len(targets) * sum(map(len, sets)), progress) as advance, measuring_on(where):
        for target, (images, whole) in product(targets, zip(sets, available, strict=True)):
            model = fitted_to_images(target, images)
            with borrowed(model, where):
                runner = Runner(model, where, batch_size)
                if restrict_classes:
                    runner.restrict_to(whole)
                log.info("%s", account(runner, images))
                if reason := better_reading(runner, images, whole):
                    raise RobustvitError(reason)
                yield _accuracy(runner, images, advance)


def _accuracy(runner: Runner, images: ImageSet, advance: Advance) -> Accuracy:
    model, labels = runner.model, runner.labels(images)
    assert labels is not None
    top1, top5 = top1_and_top5(runner, images, labels, lambda count: advance(count, model.name))
    doubts = [f"{reason}."] if (reason := at_chance(runner, images)) else []
    return Accuracy(
        model.name,
        images.title,
        len(images),
        top1,
        top5 if len(runner.classes) > 5 else None,
        (*images.notes, *model_notes(runner, images), *overlap_notes(images, model), *doubts),
    )
