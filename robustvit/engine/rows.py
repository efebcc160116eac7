"""What goes into an attack, and what comes out."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robustvit.attacks.losses import log_odds
from robustvit.engine.runner import Runner

# Why an image has no trustworthy verdict. Such an image never counts as robust.
FAULTS = ("", "zero gradient", "gradient not finite", "output not finite", "point out of bounds")
ZERO_GRADIENT, BAD_GRADIENT, BAD_OUTPUT, OUT_OF_BOUNDS = 1, 2, 3, 4


@dataclass(frozen=True)
class Rows:
    """A chunk of images after the clean pass of one model. `chosen` are the ones to attack."""

    clean: Tensor
    label: Tensor
    key: Tensor
    logits: Tensor
    gradient: Tensor | None
    chosen: Tensor

    def only(self, chosen: Tensor) -> "Rows":
        return replace(self, chosen=chosen)

    @property
    def correct(self) -> Tensor:
        return is_correct(self.logits, self.label)


def is_correct(logits: Tensor, label: Tensor) -> Tensor:
    return (logits.argmax(1) == label) & is_usable(logits)


def is_usable(logits: Tensor) -> Tensor:
    # A logit of -inf is how a model rules a class out.
    return logits.amax(1).isfinite()


def clean_pass(
    runner: Runner, clean: Tensor, label: Tensor | None, key: Tensor, gradient: bool
) -> Rows:
    """One fp32 pass serves the clean cell and the first step of FGSM, BIM and MI.

    Without labels, the model's own predictions take their place.
    """
    everything, gradients = torch.arange(len(clean), device=clean.device), None
    if gradient:
        outputs, gradients = [], torch.empty_like(clean)
        for part in everything.split(runner.batch_size):
            x = clean[part].requires_grad_()
            with torch.enable_grad():
                output = runner(x, eager=True)
                loss = log_odds(output, output.argmax(1) if label is None else label[part])
                gradients[part] = runner.gradient(loss, x)
            outputs.append(output.detach())
    logits = torch.cat(outputs) if gradient else runner.verdicts(clean)
    label = logits.argmax(1) if label is None else label
    return Rows(clean, label, key, logits, gradients, everything)


@dataclass(frozen=True)
class Found:
    """Images that an attack has finished with."""

    row: Tensor
    image: Tensor
    fooled: Tensor
    age: Tensor  # of the point at which the attack ended
    passes: Tensor
    fault: Tensor

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, which: Tensor) -> "Found":
        return Found(*(values[which] for values in vars(self).values()))


def regrouped(stream: Iterable[Found], size: int, patience: float = math.inf) -> Iterator[Found]:
    """Images finish a few at a time. A model scores them better in whole batches.

    After `patience` seconds, what has come goes on without waiting for a batch to fill.
    """
    waiting: list[Found] = []
    last = time.monotonic()

    def joined() -> Found:
        return Found(*map(torch.cat, zip(*(vars(f).values() for f in waiting), strict=True)))

    for found in stream:
        waiting.append(found)
        while sum(map(len, waiting)) >= (1 if time.monotonic() - last > patience else size):
            together = joined()
            order = torch.arange(len(together), device=together.row.device)
            waiting = [together[order[size:]]]
            yield together[order[:size]]
            last = time.monotonic()
    if sum(map(len, waiting)):
        yield joined()
