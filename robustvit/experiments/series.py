"""Runs that differ only in their jigsaw settings, their length or their seed."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from robustvit.errors import RobustvitError
from robustvit.models.checkpoint import Checkpoint
from robustvit.training.cost import seconds_left
from robustvit.training.fit import TrainingRun, fit
from robustvit.training.planner import Planner
from robustvit.utils.progress import duration

log = logging.getLogger(__name__)


def classifier_planner(data: Any = None, **keywords: Any) -> Planner:
    """`keywords` are those of `train`."""
    if "jigsaw" in keywords:
        raise RobustvitError("jigsaw has no use here, since models are trained with it and without")
    planner = Planner(data, **keywords)
    if planner.is_pretext:
        raise RobustvitError("this compares classifiers, which the pretext task does not train")
    return planner


def training_cost(runs: Sequence[TrainingRun]) -> str:
    """A sentence. It also refuses a bad setting or another run's file, before any run starts."""
    if not (left := [seconds for seconds in seconds_left(runs) if seconds]):
        return "The models are already trained."
    return f"Training {len(left)} of {len(runs)} models will take about {duration(sum(left))}."


def train_all(runs: Sequence[TrainingRun]) -> list[Checkpoint]:
    """The finished checkpoints, without their weights, which could fill the memory."""
    finished = []
    for number, run in enumerate(runs, 1):
        log.info("Model %d of %d: %s.", number, len(runs), run.out)
        finished.append(replace(fit(run), model={}, jigsaw=None, ema=None))
    return finished
