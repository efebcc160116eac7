"""Top-1 and top-5 accuracy on a whole set of images."""

from collections.abc import Callable

import numpy as np
import torch

from robustvit.data.image_set import ImageSet
from robustvit.data.stream import chunks
from robustvit.data.transforms import as_floats
from robustvit.evaluation.inference.prepared_model import PreparedModel
from robustvit.evaluation.verify.predictions import is_correct, is_usable


def top1_and_top5(
    model: PreparedModel,
    images: ImageSet,
    labels: np.ndarray,
    advance: Callable[[int], None] = lambda count: None,
) -> tuple[float, float]:
    """In percent."""
    first = among_five = 0
    everything = np.arange(len(images))
    geometry, device = model.preprocessing, model.device
    for rows, x in chunks(images, everything, geometry, 4 * model.batch_size.images, device=device):
        logits = model.logits(as_floats(x.to(device))).cpu()
        label = torch.from_numpy(labels[rows])
        best = logits.topk(min(5, logits.shape[1])).indices
        first += int(is_correct(logits, label).sum())
        among_five += int(((best == label[:, None]).any(1) & is_usable(logits)).sum())
        advance(len(rows))
    return 100 * first / len(images), 100 * among_five / len(images)
