"""Reduced precision has to earn its place, job by job."""

import logging
from collections.abc import Iterator
from pathlib import Path

import torch
from scipy.special import bdtr
from torch import Tensor

from robustvit.engine.jobs import Work
from robustvit.engine.rows import Found
from robustvit.errors import RobustvitError
from robustvit.files import digest, write_text
from robustvit.results.outcomes import Outcomes

log = logging.getLogger(__name__)
PRECISIONS = ("auto", "fp32", "fp16", "bf16")
# A shorter run would spend on the trial what it saves.
LEAST_IMAGES_FOR_AUTO = 2048
SMALLEST_TRIAL, LARGEST_TRIAL = 64, 512
# Generous, because a false alarm costs only time.
SIGNIFICANCE = 0.1


def choose_precision(asked: str, device: torch.device, images: int) -> str:
    if asked not in PRECISIONS:
        raise RobustvitError(f"--precision {asked} is not one of {', '.join(PRECISIONS)}")
    if asked != "auto":
        return asked
    # fp16 rounds eight times as finely as bf16. An image that overflows it is redone in fp32.
    return "fp16" if device.type == "cuda" and images >= LEAST_IMAGES_FOR_AUTO else "fp32"


def inflates(missed: int, extra: int) -> bool:
    """One-sided exact McNemar test: rounding alone would flip verdicts both ways equally."""
    return missed > extra and bdtr(extra, missed + extra, 0.5) < SIGNIFICANCE


class PrecisionGuard:
    """Attacks a job's first images in both precisions before any reduced outcome is recorded."""

    def __init__(self, precision: str, images: int, folder: Path) -> None:
        self.precision, self.folder = precision, folder
        self.trial_size = min(max(images // 8, SMALLEST_TRIAL), LARGEST_TRIAL)
        self._tallies: dict[object, tuple[int, int, int]] = {}  # tried, missed, extra

    def run(self, work: Work, chosen: Tensor) -> Iterator[tuple[Found, list[Outcomes]]]:
        key = (work.source.runner.model.name, work.job.attack)
        # A failed trial is kept in the run folder, so that it binds other ranks and a resume.
        failed = self.folder / "fp32-only" / digest(key[0], str(key[1]))[:16]
        if self.precision == "fp32" or work.job.is_always_fp32 or failed.exists():
            yield from work.run(chosen, "fp32")
            return
        tried, missed, extra = self._tallies.get(key, (0, 0, 0))
        if tried < self.trial_size:
            # Keys are hashes, so their order is a random one.
            chosen = chosen[work.source.rows.key[chosen].argsort()]
            trial, chosen = chosen[: self.trial_size - tried], chosen[self.trial_size - tried :]
            reduced = set().union(*(_survivors(o) for _, o in work.run(trial, self.precision)))
            exact, held = set(), []
            for result in work.run(trial, "fp32"):
                exact |= _survivors(result[1])
                held.append(result)
            # By image, because one image's verdicts in nested cells are not independent.
            missed += len({index for *_, index in reduced - exact})
            extra += len({index for *_, index in exact - reduced})
            tried += len(trial)
            self._tallies[key] = (tried, missed, extra)
            if tried == self.trial_size and inflates(missed, extra):
                write_text(failed, f"{key[0]}: {work.job.title}\n")
                log.warning(
                    "%s: fp32 fooled %d of %d images that %s left; going on in fp32.",
                    *(work.job.title, missed, tried, self.precision),
                )
            yield from held
        yield from work.run(chosen, "fp32" if inflates(missed, extra) else self.precision)


def _survivors(outcomes: list[Outcomes]) -> set[tuple[str, str, int]]:
    return {(o.target, o.cell, int(i)) for o in outcomes for i in o.index[o.columns["robust"]]}
