"""What comes out of an attack."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class AttackResult:
    """The images that an attack has finished with, one row for each."""

    # Its row in the clean batch.
    row: Tensor
    image: Tensor
    fooled: Tensor
    # The class that the model gave an image that fooled it.
    predicted: Tensor
    # The step at which the attack ended.
    step: Tensor
    passes: Tensor
    fault: Tensor
    # The highest loss, from an attack that keeps it.
    peak: Tensor
    # What fooled the image, as an index in `MEANS`.
    means: Tensor

    @classmethod
    def of(cls, row: Tensor, image: Tensor, **known: Tensor) -> "AttackResult":
        """With zeros for all that is not `known`."""
        zeros = torch.zeros_like(row)
        blank = dict.fromkeys(("predicted", "step", "passes", "fault", "means"), zeros)
        return cls(row, image, **(blank | {"fooled": zeros.bool(), "peak": zeros.float()} | known))

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, which: Tensor | slice) -> "AttackResult":
        if isinstance(which, Tensor) and which.dtype == torch.bool:
            which = which.nonzero()[:, 0]  # once, since a GPU's host has to wait for it
            which = slice(None) if len(which) == len(self) else which
        return AttackResult(*(values[which] for values in vars(self).values()))


def rebatched(
    stream: Iterable[AttackResult], size: int, patience: float = math.inf
) -> Iterator[AttackResult]:
    """Gather results, which come a few at a time, into batches of `size`.

    After `patience` seconds, what has come goes on without waiting for a batch to fill.
    """
    waiting: list[AttackResult] = []
    count, last = 0, time.monotonic()
    for result in stream:
        waiting.append(result)
        count += len(result)
        while count >= (1 if time.monotonic() - last > patience else size):
            together = concatenated(waiting)
            waiting, count = [together[size:]], max(count - size, 0)
            yield together[:size]
            last = time.monotonic()
    if count:
        yield concatenated(waiting)


def concatenated(parts: list[AttackResult]) -> AttackResult:
    if len(parts := [part for part in parts if len(part)]) == 1:
        return parts[0]
    return AttackResult(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))
