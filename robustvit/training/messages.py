"""What a run says when it starts and when it ends."""

import logging

import torch

from robustvit.analysis.statistics import accuracy_text
from robustvit.config.recipe import Recipe
from robustvit.errors import some_of
from robustvit.models.checkpoint import Checkpoint
from robustvit.training.splits import TrainingData

log = logging.getLogger(__name__)


def announce(
    recipe_name: object,
    recipe: Recipe,
    data: TrainingData,
    checkpoint: Checkpoint,
    device: torch.device,
) -> None:
    branch = f" with the jigsaw branch (η {recipe.loss.eta:g}, γ {recipe.loss.mask_ratio:g})"
    model = checkpoint.architecture.name + (branch if recipe.has_branch else "")
    log.info("Recipe %s: %s, on %s.", recipe_name, model, device)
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


def summary(checkpoint: Checkpoint) -> str:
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
    placed = ""
    if "jigsaw_accuracy" in test:
        placed = f" It places {test['jigsaw_accuracy']:.1f}% of their patches."
    return f"Step {step} was best on validation. Test {figures}, n = {test['n']:,}.{placed}"
