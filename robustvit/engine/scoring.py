"""Score images that are already made: a whole set, or one batch crafted for transfer."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from robustvit.attacks.losses import margin
from robustvit.data.image_set import ImageSet
from robustvit.data.preprocessing import as_floats
from robustvit.data.stream import chunks
from robustvit.engine.outputs import is_correct, is_usable
from robustvit.engine.precision import is_sampled, lead
from robustvit.engine.rows import Found, Rows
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
        logits = runner.verdicts(as_floats(x.to(device))).cpu()
        label = torch.from_numpy(labels[rows])
        best = logits.topk(min(5, logits.shape[1])).indices
        first += int(is_correct(logits, label).sum())
        among_five += int(((best == label[:, None]).any(1) & is_usable(logits)).sum())
        advance(len(rows))
    return 100 * first / len(images), 100 * among_five / len(images)


def scored(runner: Runner, rows: Rows, found: Found, salt: str) -> Tensor:
    """A target's logits on crafted images. Their top class is fp32's, whatever the precision.

    `rows` is its clean pass, and `salt` varies which clear verdicts fp32 checks.
    """
    if not (runner.profile.is_stock and runner.reduces(gradient=False)):
        return runner.verdicts(found.image)
    logits, band = runner.verdicts(found.image, reduced=True), rows.band[found.row]
    again = ~((lead(logits) > band) & is_usable(logits)) | is_sampled(rows.key[found.row], salt)
    if again.any():
        exact, top = runner.verdicts(found.image[again]), logits[again].argmax(1)
        runner.check_rounding(margin(exact, top), margin(logits[again], top), band[again])
        logits[again] = exact
    return logits
