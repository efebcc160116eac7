"""Score a random model by how often it is right, so that no lucky draw counts as a success."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from robustvit.attacks.losses import margin
from robustvit.attacks.randomness import key_of
from robustvit.evaluation.verify.predictions import is_correct
from robustvit.models.shortcuts import Function
from robustvit.utils.devices import private_generators

FRESH_DRAWS = 16
# An attack goes on until the mean margin is this many deviations on the wrong side.
SURE_DEVIATIONS = 2.5


def averaged(logits: Function, draws: int) -> Function:
    """Expectation over transformation: the mean logits of several draws, and so their gradient."""
    return lambda x: torch.stack([logits(x) for _ in range(draws)]).mean(0)


def fresh_draws(logits: Function, x: Tensor, key: Tensor) -> Tensor:
    """Images×draws×classes, under draws that no attack has seen.

    An image's `key` seeds them, so its clean and its attacked version meet the same ones. It
    goes through alone, because many models draw once for a whole batch.
    """
    rows = []
    for image, own in zip(x.split(1), key.tolist(), strict=True):
        with private_generators(key_of("fresh draws", own), x.device):
            rows.append(torch.cat([logits(image) for _ in range(FRESH_DRAWS)]))
    return torch.stack(rows)


def _for_each_draw(
    measure: Callable[[Tensor, Tensor], Tensor], draws: Tensor, label: Tensor
) -> Tensor:
    return measure(draws.flatten(0, 1), label.repeat_interleave(draws.shape[1])).view(
        draws.shape[:2]
    )


def share_right(draws: Tensor, label: Tensor) -> Tensor:
    return _for_each_draw(is_correct, draws, label).float().mean(1)


def confidence_offset(draws: Tensor, label: Tensor) -> Tensor:
    """What is added to each true logit, so that a mistake means one in nearly all draws."""
    return SURE_DEVIATIONS * _for_each_draw(margin, draws, label).std(1).nan_to_num(0, 0)


def with_offset(logits: Tensor, label: Tensor, amount: Tensor | None) -> Tensor:
    if amount is None:
        return logits
    return logits + amount[:, None] * F.one_hot(label, logits.shape[1])
