"""Plain accuracy on a set of images."""

from collections.abc import Callable

import numpy as np
import torch

from robustvit.data.image_set import ImageSet
from robustvit.data.stream import chunks, uploaded
from robustvit.engine.rows import is_correct, is_usable
from robustvit.engine.runner import Runner


def top1_and_top5(
    runner: Runner,
    images: ImageSet,
    labels: np.ndarray,
    advance: Callable[[int], None] = lambda count: None,
) -> tuple[float, float]:
    """In percent."""
    first = among_five = 0
    everything = np.arange(len(images))
    geometry, device = runner.model.preprocessing, runner.device
    for rows, x in chunks(images, everything, geometry, 4 * runner.batch_size, device=device):
        logits, label = runner.verdicts(uploaded(x, device)).cpu(), torch.from_numpy(labels[rows])
        best = logits.topk(min(5, logits.shape[1])).indices
        first += int(is_correct(logits, label).sum())
        among_five += int(((best == label[:, None]).any(1) & is_usable(logits)).sum())
        advance(len(rows))
    return 100 * first / len(images), 100 * among_five / len(images)
