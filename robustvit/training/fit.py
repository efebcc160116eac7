"""Claim a checkpoint file for a run, or find the run there again, and hand it to the loop."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from robustvit.analysis.statistics import accuracy_text
from robustvit.backends.choice import choose_device
from robustvit.config.options import TrainingOptions
from robustvit.config.parsing import flat_values
from robustvit.errors import RobustvitError, some_of
from robustvit.models.checkpoint import Checkpoint
from robustvit.training.compute import choose_compute
from robustvit.training.initial_model import InitialModel
from robustvit.training.loader import BatchLoader
from robustvit.training.loop import Loop
from robustvit.training.objectives.base import Objective
from robustvit.training.output_file import own_checkpoint, sole_writer
from robustvit.training.ranks import join_ranks
from robustvit.training.splits import TrainingData
from robustvit.training.trainer import Trainer
from robustvit.utils.devices import fp32_products, is_out_of_memory, private_generators

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingSetup:
    recipe_name: object
    initial: InitialModel
    objective: Objective
    data: TrainingData
    # Made only if there is training left to do, since it may decode every image.
    loader: Callable[[], BatchLoader]
    # Its starting weights are part of what tells this run from another.
    has_init: bool


def fit(make_setup: Callable[[], TrainingSetup], out: Path, options: TrainingOptions) -> Checkpoint:
    """Train into `out`. `make_setup` draws the first weights, so it is called under the seed."""
    where, seed = choose_device(options.device), options.seed
    ranks = join_ranks(where, options.alone)
    with ExitStack() as stack:
        stack.enter_context(private_generators(seed, where))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        setup = make_setup()
        if ranks.rank == 0:
            stack.enter_context(sole_writer(out))
        checkpoint = own_checkpoint(out, _first_checkpoint(setup, seed))
        ranks.anyone(False)  # every rank has read the file before the first one writes it
        if "test" in checkpoint.training:
            log.info("%s is already finished. %s", out, _summary(checkpoint))
            return checkpoint
        _announce(setup, checkpoint, where)

        loader = setup.loader()
        parameters = sum(weight.numel() for weight in setup.objective.parameters())
        compute = choose_compute(loader, parameters, where, options)
        stack.enter_context(fp32_products(tf32=compute.tf32))
        try:
            trainer = Trainer(setup.objective, ranks, loader, compute)
            checkpoint = Loop(trainer, setup.data, checkpoint, out).run(options)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            smaller = min(compute.micro_batch, loader.size) // 2
            advice = f"; go on with --micro-batch {smaller}" if smaller else ", even with one image"
            raise RobustvitError(f"out of memory{advice}") from error
    log.info("Wrote %s. %s", out, _summary(checkpoint))
    return checkpoint


def _first_checkpoint(setup: TrainingSetup, seed: int) -> Checkpoint:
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


def _announce(setup: TrainingSetup, checkpoint: Checkpoint, device: torch.device) -> None:
    recipe, data = setup.objective.recipe, setup.data
    branch = f" with the jigsaw branch (η {recipe.loss.eta:g}, γ {recipe.loss.mask_ratio:g})"
    model = checkpoint.architecture.name + (branch if recipe.has_branch else "")
    log.info("Recipe %s: %s, on %s.", setup.recipe_name, model, device)
    train, validation, test = (
        f"{len(part):,}" for part in (data.train, data.validation, data.test)
    )
    cut = " (each class cut to the smallest)" if recipe.augmentation.balance_classes else ""
    classes = f"; classes {some_of(checkpoint.classes)}" if checkpoint.classes else ""
    log.info(
        "%s training%s, %s validation and %s test images%s.", train, cut, validation, test, classes
    )
    log.info("%s", data.train.account)
    for note in dict.fromkeys(data.train.notes + data.validation.notes + data.test.notes):
        log.info("%s", note)
    if step := checkpoint.training.get("step"):
        log.info("Going on from step %d.", step)


def _summary(checkpoint: Checkpoint) -> str:
    test, step = checkpoint.training["test"], checkpoint.training["best"]["step"]
    if "mean_iou" in test:
        pixels, iou = test["pixel_accuracy"], test["mean_iou"]
        figures = f"pixel accuracy in percent: {pixels:.1f}, mIoU {iou:.1f}"
    elif "top1" in test:
        figures = f"top-1 in percent: {accuracy_text(test['top1'], test['n'])}"
    else:
        return f"Step {step} places {test['jigsaw_accuracy']:.1f}% of the test images' patches."
    if "pgd_top1" in test:
        figures += f", and {accuracy_text(test['pgd_top1'], test['n'])} under PGD-10"
    if "noisy_top1" in test:
        figures += f", and {accuracy_text(test['noisy_top1'], test['n'])} under the noise"
    return f"Step {step} was best on validation. Test {figures}, n = {test['n']:,}."
