"""`robustvit.train`: choose the recipe, set a run up or find it again, and hand it to the loop."""

import logging
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from robustvit.data.label_spaces import imagenet_classes
from robustvit.data.published import find_layout
from robustvit.data.sources import Source
from robustvit.devices import choose_device, is_out_of_memory, private_randomness
from robustvit.errors import RobustvitError
from robustvit.files import digest
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.weights import read_file
from robustvit.results.statistics import accuracy_text
from robustvit.training.batches import Batches
from robustvit.training.loop import Loop, Machine
from robustvit.training.networks import starting_point
from robustvit.training.objectives import make_objective
from robustvit.training.ranks import join_ranks
from robustvit.training.recipe import Recipe, read_recipe
from robustvit.training.scoring import labels_for
from robustvit.training.splits import TrainingData, split_for_training
from robustvit.training.stepping import Learner

log = logging.getLogger(__name__)
# Up to this side, ImageNet's backbones would see mostly interpolation.
LARGEST_SMALL_IMAGE = 64
# Pixels to a micro-batch: 16 images of 224×224 on a CPU, and 128 on a GPU.
MICRO_BATCH_PIXELS = {"cpu": 16 * 224 * 224, "cuda": 128 * 224 * 224}
LEAST_PIXELS_FOR_COMPILING = 1_000_000 * 224 * 224


def train(
    data: Any = None,
    *,
    recipe: str | Path | None = None,
    out: str | Path = "ckpt.pt",
    init: str | Path | Sequence[str | Path] = (),
    labels: str | Path | None = None,
    label_column: str | None = None,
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

    `overrides` are recipe fields, such as `jigsaw=True` or `epochs=5`. With `alone`, this process
    trains by itself even under torchrun.
    """
    out, where = Path(out), choose_device(device)
    if precision not in ("auto", "fp32", "bf16"):
        raise RobustvitError(f"precision {precision} is not one of auto, fp32, bf16")
    if data is None:
        log.info("No --data was given, so this trains on scikit-learn's 8×8 digits.")
    source = Source("digits" if data is None else data, labels, label_column)
    objective_name = (
        read_recipe(recipe, overrides).objective if recipe else overrides.get("objective")
    )
    is_pretext = objective_name == "pretext"
    splits = split_for_training(source.unlabelled() if is_pretext else source)
    shape = splits.typical_shape()
    recipe_name = recipe or fitting_recipe(source, splits, shape)
    chosen = read_recipe(recipe_name, overrides)
    splits = splits.balanced() if chosen.balance_classes else splits
    classes = () if is_pretext else splits.train.classes
    if len(classes) == 1:
        raise RobustvitError(f"{splits.train.source} has only one class, {classes[0]}")
    for images in (splits.validation, splits.test):  # an unknown class must not wait for the end
        labels_for(images, classes)
    for note in dict.fromkeys(splits.train.notes + splits.test.notes):
        log.warning("%s", note)

    ranks = join_ranks(where, alone)
    with ExitStack() as stack:
        stack.enter_context(_private_generators(seed, where))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if ranks.rank == 0:
            stack.enter_context(_sole_writer(out))
        paths = [Path(init)] if isinstance(init, str | Path) else [Path(path) for path in init]
        start = starting_point(chosen, classes, shape, paths)
        objective, preprocessing = make_objective(start, chosen), start.model.preprocessing
        donors = start.model.weights_hash() if paths else None
        run = digest(asdict(chosen) | {"description": ""}, seed, splits.fingerprint(), donors)
        checkpoint = _earlier(out, run) or Checkpoint(
            {},
            start.architecture,
            classes,
            preprocessing,
            splits.record,
            asdict(chosen),
            training={"run": run, "seed": seed},
        )
        ranks.anyone(False)  # every rank has read the file before the first one writes it
        if "test" in checkpoint.training:
            log.info("%s is already finished. %s", out, summarize(checkpoint))
            return checkpoint
        _announce(recipe_name, chosen, checkpoint, splits, where, out)

        batches = Batches(
            splits.train,
            labels_for(splits.train, classes),
            max(len(classes), 1),
            preprocessing,
            chosen,
            seed,
        )
        pixels, on_gpu = preprocessing.size[0] * preprocessing.size[1], where.type == "cuda"
        seen = (
            chosen.steps * batches.size
            if chosen.steps
            else (chosen.epochs or 0) * len(splits.train)
        )
        if compile is None:
            compile = on_gpu and seen * pixels >= LEAST_PIXELS_FOR_COMPILING
        can_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        bf16 = precision == "bf16" or (precision == "auto" and can_bf16 and chosen.mixed_precision)
        if workers is None:
            cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            workers = min(max(cores - 1, 0), 16) if on_gpu and batches.cached is None else 0
        # Co-teaching ranks the images of a micro-batch, so it keeps its batch whole.
        fitting = (
            batches.size if chosen.halves == 2 else max(MICRO_BATCH_PIXELS[where.type] // pixels, 1)
        )
        machine = Machine(micro_batch or min(fitting, 512), workers, progress, tensorboard)
        try:
            learner = Learner(objective, ranks, batches.steps_per_epoch, seed, bf16, compile)
            checkpoint = Loop(learner, batches, splits, checkpoint, out, machine).run()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            smaller = max(min(machine.micro_batch, batches.size) // 2, 1)
            raise RobustvitError(f"out of memory; go on with --micro-batch {smaller}") from error
    log.info("Wrote %s. %s", out, summarize(checkpoint))
    return checkpoint


def fitting_recipe(source: Source, splits: TrainingData, shape: tuple[int, int, int]) -> str:
    if isinstance(source.data, str | Path):
        if source.data == "digits":
            return "digits"
        if layout := find_layout(Path(source.data)):
            return layout[0]
    if max(shape[1:]) <= LARGEST_SMALL_IMAGE:
        return "small-images"
    is_imagenet = splits.train.classes == imagenet_classes() and len(splits.train) > 1_000_000
    return "imagenet-small" if is_imagenet else "finetune"


def _earlier(out: Path, run: str) -> Checkpoint | None:
    if not out.exists():
        return None
    try:
        checkpoint = Checkpoint.parse(read_file(out), out)
    except RobustvitError:
        raise RobustvitError(f"{out} exists and is not this run's; choose another --out") from None
    if checkpoint.training.get("run") != run:
        raise RobustvitError(
            f"{out} belongs to a run with other settings or data; choose another --out"
        )
    return checkpoint


def _announce(
    name: object,
    recipe: Recipe,
    checkpoint: Checkpoint,
    splits: TrainingData,
    device: torch.device,
    out: Path,
) -> None:
    branch = f" with the jigsaw branch (η {recipe.eta:g}, γ {recipe.mask_ratio:g})"
    log.info(
        "Recipe %s: %s%s, on %s. %s training, %s validation and %s test images.",
        *(name, checkpoint.architecture.name, branch * recipe.has_branch, device),
        *(f"{len(images):,}" for images in (splits.train, splits.validation, splits.test)),
    )
    if step := checkpoint.training.get("step"):
        log.info("Going on from step %d of %s.", step, out)


def summarize(checkpoint: Checkpoint) -> str:
    test, step = checkpoint.training["test"], checkpoint.training["best"]["step"]
    if "top1" not in test:
        return f"Step {step} places {test['jigsaw_accuracy']:.1f}% of the test images' patches."
    figure = accuracy_text(test["top1"], test["n"])
    return (
        f"Step {step} was best on validation. Test top-1 in percent: {figure}, n = {test['n']:,}."
    )


@contextmanager
def _sole_writer(out: Path) -> Iterator[None]:
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out.with_name(f".{out.name}.lock")).acquire(timeout=0)
    except Timeout as error:
        raise RobustvitError(f"another run is writing {out}") from error
    with lock:
        yield


@contextmanager
def _private_generators(seed: int, device: torch.device) -> Iterator[None]:
    """timm's augmentation draws from all three global generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with private_randomness(seed, device):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
