"""Claim a checkpoint file for a run, or find the run there again, and hand it to the loop."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from robustvit.devices import choose_device, fp32_products, is_out_of_memory, private_generators
from robustvit.errors import RobustvitError, some_of
from robustvit.models.checkpoint import Checkpoint
from robustvit.results.statistics import accuracy_text
from robustvit.training.destination import own_checkpoint, sole_writer
from robustvit.training.feed import Feed
from robustvit.training.loop import Loop
from robustvit.training.machine import tune
from robustvit.training.networks import Start
from robustvit.training.objectives.base import Objective
from robustvit.training.ranks import join_ranks
from robustvit.training.splits import TrainingData
from robustvit.training.stepping import Learner

log = logging.getLogger(__name__)
OPTIONS = (
    "device",
    "precision",
    "compile",
    "micro_batch",
    "workers",
    "tensorboard",
    "progress",
    "alone",
)


@dataclass(frozen=True)
class Plan:
    recipe_name: object
    start: Start
    objective: Objective
    data: TrainingData
    # Made only if there is training left to do, since it may decode every image.
    feed: Callable[[], Feed]
    # Its starting weights are part of what tells this run from another.
    inherits: bool


def split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords of `fit`, and the rest, which are recipe fields."""
    options = {key: value for key, value in settings.items() if key in OPTIONS}
    return options, {key: value for key, value in settings.items() if key not in OPTIONS}


def fit(
    make_plan: Callable[[], Plan],
    out: Path,
    seed: int,
    device: str | torch.device | None = None,
    precision: str = "auto",
    compile: bool | None = None,
    micro_batch: int | None = None,
    workers: int | None = None,
    tensorboard: str | Path | None = None,
    progress: bool = False,
    alone: bool = False,
) -> Checkpoint:
    """`make_plan` is called under the run's seed, because it draws the first weights."""
    where = choose_device(device)
    ranks = join_ranks(where, alone)
    with ExitStack() as stack:
        stack.enter_context(private_generators(seed, where))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        plan = make_plan()
        if ranks.rank == 0:
            stack.enter_context(sole_writer(out))
        checkpoint = own_checkpoint(out, _blank(plan, seed))
        ranks.anyone(False)  # every rank has read the file before the first one writes it
        if "test" in checkpoint.training:
            log.info("%s is already finished. %s", out, _summary(checkpoint))
            return checkpoint
        _announce(plan, checkpoint, where)

        feed = plan.feed()
        parameters = sum(weight.numel() for weight in plan.objective.parameters())
        machine = tune(feed, parameters, where, precision, compile, micro_batch, workers)
        stack.enter_context(fp32_products(tf32=machine.tf32))
        try:
            learner = Learner(plan.objective, ranks, feed, machine)
            checkpoint = Loop(learner, plan.data, checkpoint, out).run(progress, tensorboard)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            smaller = min(machine.micro_batch, feed.size) // 2
            mend = f"; go on with --micro-batch {smaller}" if smaller else ", even with one image"
            raise RobustvitError(f"out of memory{mend}") from error
    log.info("Wrote %s. %s", out, _summary(checkpoint))
    return checkpoint


def _blank(plan: Plan, seed: int) -> Checkpoint:
    model = plan.start.model
    init = model.weights_hash() if plan.inherits else None
    return Checkpoint(
        {},
        plan.start.architecture,
        model.classes,
        model.preprocessing,
        plan.data.record(),
        asdict(plan.objective.recipe),
        training={"run": {"seed": seed, "data": plan.data.fingerprint, "init": init}},
    )


def _announce(plan: Plan, checkpoint: Checkpoint, device: torch.device) -> None:
    recipe, data = plan.objective.recipe, plan.data
    branch = f" with the jigsaw branch (η {recipe.eta:g}, γ {recipe.mask_ratio:g})"
    model = checkpoint.architecture.name + branch * recipe.has_branch
    log.info("Recipe %s: %s, on %s.", plan.recipe_name, model, device)
    log.info(
        "%s training%s, %s validation and %s test images%s.",
        f"{len(data.train):,}",
        " (each class cut to the smallest)" * recipe.balance_classes,
        f"{len(data.validation):,}",
        f"{len(data.test):,}",
        f"; classes {some_of(checkpoint.classes)}" * bool(checkpoint.classes),
    )
    log.info("%s", data.train.account)
    for note in dict.fromkeys(data.train.notes + data.validation.notes + data.test.notes):
        log.info("%s", note)
    if step := checkpoint.training.get("step"):
        log.info("Going on from step %d.", step)


def _summary(checkpoint: Checkpoint) -> str:
    test, step = checkpoint.training["test"], checkpoint.training["best"]["step"]
    if "mean_iou" in test:
        figures = "pixel accuracy in percent: {pixel_accuracy:.1f}, mIoU {mean_iou:.1f}".format(
            **test
        )
    elif "top1" in test:
        figures = f"top-1 in percent: {accuracy_text(test['top1'], test['n'])}"
    else:
        return f"Step {step} places {test['jigsaw_accuracy']:.1f}% of the test images' patches."
    if "pgd_top1" in test:
        figures += f", and {accuracy_text(test['pgd_top1'], test['n'])} under PGD-10"
    return f"Step {step} was best on validation. Test {figures}, n = {test['n']:,}."
