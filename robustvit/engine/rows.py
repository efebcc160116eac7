"""What goes into an attack, and what comes out."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from robustvit.attacks.base import State
from robustvit.attacks.losses import log_odds
from robustvit.engine.expectation import FRESH_DRAWS, fresh_draws
from robustvit.engine.outputs import is_correct
from robustvit.engine.runner import Runner

# Why an image has no trustworthy verdict.
FAULTS = ("", "zero gradient", "gradient not finite", "output not finite", "point out of bounds")
ZERO_GRADIENT, BAD_GRADIENT, BAD_OUTPUT, OUT_OF_BOUNDS = 1, 2, 3, 4
# What fooled an image, where the attack has several means.
MEANS = (
    *("", "gradient", "smoothed gradient", "inner scores", "bpda", "inner network", "stand-in"),
    *("straight through", "queries", "decisions"),
)


def is_blind(fault: Tensor) -> Tensor:
    """The attack had no gradient to follow, which is no fault of the image's."""
    return (fault == ZERO_GRADIENT) | (fault == BAD_GRADIENT)


def is_valid(fault: Tensor) -> Tensor:
    """Whether the image can count as robust."""
    return (fault == 0) | is_blind(fault)


@dataclass(frozen=True)
class Rows:
    """A chunk of images after the clean pass of one model. `chosen` are the ones to attack."""

    clean: Tensor
    label: Tensor
    key: Tensor
    logits: Tensor
    # How near the boundary a rounded margin has to be for fp32 to decide.
    band: Tensor
    gradient: Tensor | None
    chosen: Tensor
    # If several rows share an image: each row's place in `clean`.
    origin: Tensor | None = None
    # Further entries of each row's state.
    inputs: State = field(default_factory=dict)
    # Of a random model, whose `logits` are the mean of these: images×draws×classes.
    draws: Tensor | None = None

    def only(self, chosen: Tensor) -> "Rows":
        return replace(self, chosen=chosen)

    @property
    def correct(self) -> Tensor:
        return is_correct(self.logits, self.label)


def clean_pass(
    runner: Runner,
    clean: Tensor,
    label: Tensor | None,
    key: Tensor,
    gradient: bool,
    searched: bool = True,
    chosen: Tensor | None = None,
) -> Rows:
    """The clean images' fp32 logits, for the rows `chosen` or else for all.

    With `gradient`, also the first step's gradient, which FGSM, BIM and MI share. If the images
    will be `searched` in reduced precision, also their bands. Without labels, the model's own
    predictions take their place.
    """
    chosen = torch.arange(len(clean), device=clean.device) if chosen is None else chosen
    logits = clean.new_zeros(len(clean), len(runner.classes))
    if runner.is_random:
        draws = logits[:, None].repeat(1, FRESH_DRAWS, 1)
        if len(chosen):
            draws[chosen] = fresh_draws(runner.verdicts, clean[chosen], key[chosen])
        label = draws.mean(1).argmax(1) if label is None else label
        return Rows(clean, label, key, draws.mean(1), logits[:, 0], None, chosen, draws=draws)
    gradients, band = torch.empty_like(clean) if gradient else None, clean.new_zeros(len(clean))
    for part in chosen.split(runner.batch_size) if len(chosen) else ():
        x, rounded = clean.index_select(0, part), None
        if gradients is None:
            exact = runner.verdicts(x)
        else:
            with torch.enable_grad():
                output = runner(
                    x.requires_grad_(), runner.searching(runner.chosen(True, gradient=True))
                )
                exact = output.detach()
                if runner.reduces(gradient=True):
                    rounded, exact = exact, runner.verdicts(x.detach())
                loss = log_odds(output, exact.argmax(1) if label is None else label[part])
            gradients[part], x = runner.gradient(loss, x), x.detach()
        runner.check_tuning(x, exact)
        logits[part] = exact
        if searched and runner.reduces(gradient=False):
            rounded = runner.verdicts(x, reduced=True) if rounded is None else rounded
            band[part] = runner.chosen(True, gradient=False).band(exact, rounded)
    label = logits.argmax(1) if label is None else label
    return Rows(clean, label, key, logits, band, gradients, chosen)


@dataclass(frozen=True)
class Found:
    """Images that an attack has finished with."""

    row: Tensor
    image: Tensor
    fooled: Tensor
    age: Tensor  # of the point at which the attack ended
    passes: Tensor
    fault: Tensor
    # The highest loss, from an attack that keeps it.
    peak: Tensor
    # A place in `MEANS`.
    means: Tensor

    @classmethod
    def of(cls, row: Tensor, image: Tensor, **known: Tensor) -> "Found":
        """With zeros for all that is not `known`."""
        zeros = torch.zeros_like(row)
        blank = dict.fromkeys(("age", "passes", "fault", "means"), zeros)
        return cls(row, image, **(blank | {"fooled": zeros.bool(), "peak": zeros.float()} | known))

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, which: Tensor | slice) -> "Found":
        if isinstance(which, Tensor) and which.dtype == torch.bool:
            which = which.nonzero()[:, 0]  # once, since a GPU's host has to wait for it
            which = slice(None) if len(which) == len(self) else which
        return Found(*(values[which] for values in vars(self).values()))


def regrouped(stream: Iterable[Found], size: int, patience: float = math.inf) -> Iterator[Found]:
    """Images finish a few at a time. A model scores them better in whole batches.

    After `patience` seconds, what has come goes on without waiting for a batch to fill.
    """
    waiting: list[Found] = []
    count, last = 0, time.monotonic()
    for found in stream:
        waiting.append(found)
        count += len(found)
        while count >= (1 if time.monotonic() - last > patience else size):
            together = joined(waiting)
            waiting, count = [together[size:]], max(count - size, 0)
            yield together[:size]
            last = time.monotonic()
    if count:
        yield joined(waiting)


def joined(parts: list[Found]) -> Found:
    if len(parts := [part for part in parts if len(part)]) == 1:
        return parts[0]
    return Found(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))
