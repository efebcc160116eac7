"""Clean top-1 and top-5 for several models on several sets (the paper's Table 1)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from robustvit.data.label_spaces import model_labels
from robustvit.data.sources import Source
from robustvit.data.stream import chunks
from robustvit.devices import choose_device, measuring_on
from robustvit.engine.rows import is_correct, is_usable
from robustvit.engine.runner import Runner, borrowed
from robustvit.evaluation.subject import choose_images
from robustvit.models.description import describe
from robustvit.models.loading import Model, load_all
from robustvit.progress import progress_bar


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
    seed: int = 0,
    crop_pct: float | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    progress: bool = False,
    **description: Any,
) -> Iterator[Accuracy]:
    where = choose_device(device)
    crop = {} if crop_pct is None else {"crop_pct": crop_pct}
    targets = [target.variant(crop) for target in load_all(models, describe(description))]
    sets = [choose_images(source, split, targets).sample(limit, seed) for source in sources]
    with progress_bar(len(targets) * sum(map(len, sets)), progress) as advance, measuring_on(where):
        for target in targets:
            with borrowed(target, where):
                runner = Runner(target, where, batch_size)
                for images in sets:
                    labels = torch.from_numpy(model_labels(images, runner.classes, target.name))
                    first = among_five = 0
                    everything = np.arange(len(images))
                    for rows, x in chunks(
                        images, everything, target.preprocessing, 4 * runner.batch_size
                    ):
                        logits, label = runner.verdicts(x.to(where)).cpu(), labels[rows]
                        best = logits.topk(min(5, logits.shape[1])).indices
                        first += int(is_correct(logits, label).sum())
                        among_five += int(
                            ((best == label[:, None]).any(1) & is_usable(logits)).sum()
                        )
                        advance(len(rows), target.name)
                    n = len(images)
                    name = images.source + ("" if images.split == "all" else f" ({images.split})")
                    top5 = 100 * among_five / n if len(runner.classes) > 5 else None
                    yield Accuracy(
                        target.name, name, n, 100 * first / n, top5, (*images.notes, *target.notes)
                    )
