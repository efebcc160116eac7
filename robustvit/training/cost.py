"""What a run will cost, in operations and in time, without writing a file."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from robustvit.backends.choice import choose_device
from robustvit.training.fit import TrainingRun, TrainingSetup, found_checkpoint, set_up, trainer_for
from robustvit.training.ranks import Ranks
from robustvit.utils.cluster import rank_and_world
from robustvit.utils.progress import quietly

# The first steps also allocate memory and choose kernels.
TIMED_STEPS = 3
# A held-out image takes a forward pass, which is a third of a training pass.
SCORING_SHARE = 1 / 3


class _Flops(TorchDispatchMode):
    """torch's own counter tracks modules with hooks, which an attack's gradient would break."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=output)
        return output


def steps_and_flops(run: TrainingRun) -> tuple[int, int]:
    """The run's steps, and the operations of the matrix products for a few images of one step.

    They are counted on the host, so the count is the same on every machine.
    """
    with quietly(), set_up(run, torch.device("cpu")) as setup:
        loader, objective = setup.loader(), setup.objective
        batch = loader.batch(0, np.arange(min(loader.units, 2)))
        with sdpa_kernel(SDPBackend.MATH), _Flops() as flops:
            objective(*objective.prepare(batch, 0, 1))["loss"].backward()
    return loader.steps, flops.total


def seconds_left(runs: Sequence[TrainingRun]) -> list[float]:
    """For each run. Runs with the same recipe are timed once."""
    rates, left = dict[str, float](), []
    for run in runs:
        device = choose_device(run.options.device)
        with quietly(), set_up(run, device) as setup:
            state = found_checkpoint(run, setup).training
            if "test" in state:
                left.append(0.0)
                continue
            loader, recipe = setup.loader(), str(setup.objective.recipe)
            if recipe not in rates:
                rates[recipe] = _seconds_an_image(run, setup, device)
        steps = loader.steps - state.get("step", 0)
        scored = -(-steps // loader.validate_every) * len(setup.data.validation)
        images = steps * loader.size + SCORING_SHARE * (scored + len(setup.data.test))
        left.append(images * rates[recipe] / rank_and_world()[1])
    return left


def _seconds_an_image(run: TrainingRun, setup: TrainingSetup, device: torch.device) -> float:
    """From steps of one micro-batch. Compiling would take longer than the estimate is worth."""
    options, times = replace(run.options, compile=False, workers=0), []
    with trainer_for(setup, Ranks(device), options) as trainer:
        if not setup.objective.prepares_whole_batch:
            trainer.parts = trainer.parts[:1]
        with closing(trainer.stream(range(TIMED_STEPS))) as stream:
            # On a GPU, workers make the batches while it trains.
            batches = iter(list(stream)) if device.type == "cuda" else stream
            for step in range(TIMED_STEPS):
                started = time.perf_counter()
                float(trainer.step(step, batches)["loss"])  # waits for the device
                times.append(time.perf_counter() - started)
    return min(times) / (sum(map(len, trainer.parts)) * trainer.recipe.batch_multiple)
