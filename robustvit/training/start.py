"""`robustvit.train`: set a run up, or find it again, and hand it to the loop."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from robustvit.data.sources import Source
from robustvit.devices import choose_device, is_out_of_memory, private_generators
from robustvit.errors import RobustvitError, some_of
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.description import describe
from robustvit.results.statistics import accuracy_text
from robustvit.training.batches import Batches
from robustvit.training.choosing import fitting_recipe, refuse_ignored
from robustvit.training.destination import own_checkpoint, sole_writer
from robustvit.training.loop import Loop
from robustvit.training.machine import tune
from robustvit.training.networks import starting_point
from robustvit.training.objectives import make_objective
from robustvit.training.ranks import join_ranks
from robustvit.training.recipe import Recipe, read_recipe
from robustvit.training.splits import TrainingData, split_for_training
from robustvit.training.stepping import Learner

log = logging.getLogger(__name__)


def train(
    data: Any = None,
    *,
    recipe: str | Path | None = None,
    out: str | Path = "ckpt.pt",
    init: str | Path | Sequence[str | Path] = (),
    classes: str | Path | Sequence[str] | None = None,
    labels: str | Path | None = None,
    label_column: str | None = None,
    skip_unreadable: bool = False,
    seed: int = 0,
    device: str | torch.device | None = None,
    precision: str = "auto",
    compile: bool | None = None,
    micro_batch: int | None = None,
    workers: int | None = None,
    tensorboard: str | Path | None = None,
    progress: bool = False,
    alone: bool = False,
    **overrides: Any,
) -> Checkpoint:
    """Train a model, or go on with the run in `out`, and return the finished checkpoint.

    `overrides` are recipe fields, such as `jigsaw=True` or `epochs=5`. `classes` names the outputs
    of bare `init` weights. With `alone`, this process trains by itself even under torchrun.
    """
    out, where = Path(out), choose_device(device)
    inits = [init] if isinstance(init, str | Path) else list(init)
    if classes is not None and not inits:
        raise RobustvitError("--classes names the outputs of --init weights, and there are none")
    if data is None:
        log.info("No --data was given, so this trains on scikit-learn's 8×8 digits.")
        data = Source("digits", labels, label_column, named=True)
    source = data if isinstance(data, Source) else Source(data, labels, label_column)
    objective_name = read_recipe(recipe).objective if recipe else None
    is_pretext = overrides.get("objective", objective_name) == "pretext"
    splits = split_for_training(source, needs_labels=not is_pretext).checked(skip_unreadable)
    recipe_name = recipe or fitting_recipe(source, splits, overrides, inits)
    chosen = read_recipe(recipe_name, overrides)
    splits = splits.balanced() if chosen.balance_classes else splits
    outputs = () if is_pretext else splits.checked_classes()

    ranks = join_ranks(where, alone)
    with ExitStack() as stack:
        stack.enter_context(private_generators(seed, where))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        described = describe({"arch": overrides.get("arch"), "classes": classes})
        start = starting_point(chosen, outputs, splits.typical_shape, inits, described)
        refuse_ignored(overrides, chosen, start.architecture, bool(inits))
        objective, shape = make_objective(start, chosen), start.model.preprocessing

        if ranks.rank == 0:
            stack.enter_context(sole_writer(out))
        run = {
            "seed": seed,
            "data": splits.fingerprint,
            "init": start.model.weights_hash() if inits else None,
        }
        new = Checkpoint(
            {},
            start.architecture,
            outputs,
            shape,
            splits.record(),
            asdict(chosen),
            training={"run": run},
        )
        checkpoint = own_checkpoint(out, new)
        ranks.anyone(False)  # every rank has read the file before the first one writes it
        if "test" in checkpoint.training:
            log.info("%s is already finished. %s", out, summarize(checkpoint))
            return checkpoint
        _announce(recipe_name, chosen, checkpoint, splits, where)

        batches = Batches(splits.train, outputs, shape, chosen, seed)
        machine = tune(batches, where, precision, compile, micro_batch, workers)
        try:
            learner = Learner(objective, ranks, batches, machine)
            checkpoint = Loop(learner, splits, checkpoint, out).run(progress, tensorboard)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            smaller = max(min(machine.micro_batch, batches.size) // 2, 1)
            raise RobustvitError(f"out of memory; go on with --micro-batch {smaller}") from error
    log.info("Wrote %s. %s", out, summarize(checkpoint))
    return checkpoint


def _announce(
    name: object, recipe: Recipe, checkpoint: Checkpoint, splits: TrainingData, device: torch.device
) -> None:
    branch = f" with the jigsaw branch (η {recipe.eta:g}, γ {recipe.mask_ratio:g})"
    log.info(
        "Recipe %s: %s%s, on %s.",
        name,
        checkpoint.architecture.name,
        branch * recipe.has_branch,
        device,
    )
    log.info(
        "%s training%s, %s validation and %s test images%s.",
        f"{len(splits.train):,}",
        " (each class cut to the smallest)" * recipe.balance_classes,
        f"{len(splits.validation):,}",
        f"{len(splits.test):,}",
        f"; classes {some_of(checkpoint.classes)}" * bool(checkpoint.classes),
    )
    for note in dict.fromkeys(splits.train.notes + splits.validation.notes + splits.test.notes):
        log.info("%s", note)
    if step := checkpoint.training.get("step"):
        log.info("Going on from step %d.", step)


def summarize(checkpoint: Checkpoint) -> str:
    test, step = checkpoint.training["test"], checkpoint.training["best"]["step"]
    if "top1" not in test:
        return f"Step {step} places {test['jigsaw_accuracy']:.1f}% of the test images' patches."
    figures = accuracy_text(test["top1"], test["n"])
    if "pgd_top1" in test:
        figures += f", and {accuracy_text(test['pgd_top1'], test['n'])} under PGD-10"
    return (
        f"Step {step} was best on validation. Test top-1 in percent: {figures}, n = {test['n']:,}."
    )
