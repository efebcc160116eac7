"""Claim a checkpoint file for a run, or find the run there again, and hand it to the loop."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from robustvit.backends.choice import choose_device
from robustvit.config.options import TrainingOptions
from robustvit.config.parsing import flat_values
from robustvit.errors import RobustvitError
from robustvit.models.checkpoint import Checkpoint
from robustvit.training.compute import choose_compute
from robustvit.training.initial_model import InitialModel
from robustvit.training.loader import BatchLoader
from robustvit.training.loop import Loop
from robustvit.training.messages import announce, summary
from robustvit.training.objectives.base import Objective
from robustvit.training.output_file import own_checkpoint, sole_writer
from robustvit.training.ranks import Ranks, join_ranks
from robustvit.training.splits import TrainingData
from robustvit.training.trainer import Trainer
from robustvit.utils.devices import fp32_products, is_out_of_memory, private_generators
from robustvit.utils.memory import keeping_freed_memory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingSetup:
    recipe_name: object
    initial: InitialModel
    objective: Objective
    data: TrainingData
    loader: Callable[[], BatchLoader]
    # Its starting weights are part of what tells this run from another.
    has_init: bool


@dataclass(frozen=True)
class TrainingRun:
    # It draws the first weights, so it is called under the seed.
    make_setup: Callable[[], TrainingSetup]
    out: Path
    options: TrainingOptions


def fit(run: TrainingRun) -> Checkpoint:
    """Train into the run's file, or go on from what that holds."""
    where, out = choose_device(run.options.device), run.out
    ranks = join_ranks(where, run.options.alone)
    with set_up(run, where) as setup, sole_writer(out) if ranks.rank == 0 else nullcontext():
        checkpoint = found_checkpoint(run, setup)
        ranks.anyone(False)  # every rank has read the file before the first one writes it
        if "test" in checkpoint.training:
            log.info("%s is already finished. %s", out, summary(checkpoint))
        else:
            announce(setup.recipe_name, setup.objective.recipe, setup.data, checkpoint, where)
            with trainer_for(setup, ranks, run.options) as trainer:
                checkpoint = Loop(trainer, setup.data, checkpoint, out).run(run.options)
            log.info("Wrote %s. %s", out, summary(checkpoint))
    if ranks.rank == 0 and (warning := checkpoint.about_an_unlearnt_head(out.name)):
        log.warning("%s Train for longer, or with a higher eta.", warning)
    return checkpoint


@contextmanager
def set_up(run: TrainingRun, device: torch.device) -> Iterator[TrainingSetup]:
    """The block has the run's own random state, and gradients whatever the caller has set."""
    with (
        private_generators(run.options.seed, device),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield run.make_setup()


@contextmanager
def trainer_for(setup: TrainingSetup, ranks: Ranks, options: TrainingOptions) -> Iterator[Trainer]:
    loader = setup.loader()
    parameters = sum(weight.numel() for weight in setup.objective.parameters())
    compute = choose_compute(loader, parameters, ranks.device, options)
    try:
        with fp32_products(tf32=compute.tf32), keeping_freed_memory():
            yield Trainer(setup.objective, ranks, loader, compute)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        smaller = min(compute.micro_batch, loader.size) // 2
        advice = f"; go on with --micro-batch {smaller}" if smaller else ", even with one image"
        raise RobustvitError(f"out of memory{advice}") from error


def found_checkpoint(run: TrainingRun, setup: TrainingSetup) -> Checkpoint:
    """What the run's file holds, or else the checkpoint that it starts with."""
    return own_checkpoint(run.out, first_checkpoint(run, setup))


def first_checkpoint(run: TrainingRun, setup: TrainingSetup) -> Checkpoint:
    """It has no weights yet."""
    seed = run.options.seed
    model = setup.initial.model
    init = model.weights_hash() if setup.has_init else None
    return Checkpoint(
        {},
        setup.initial.architecture,
        model.classes,
        model.preprocessing,
        setup.data.record(),
        flat_values(setup.objective.recipe),
        training={"run": {"seed": seed, "data": setup.data.fingerprint, "init": init}},
    )
