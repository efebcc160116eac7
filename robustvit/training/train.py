"""`robustvit.train`: choose the data, the recipe and the network of a classifier."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from robustvit.config.fields import as_list
from robustvit.config.options import model_settings, split_training_keywords
from robustvit.config.recipe import read_recipe
from robustvit.data.source import DataSource
from robustvit.errors import RobustvitError
from robustvit.models.checkpoint import Checkpoint
from robustvit.training.batches import Batches
from robustvit.training.fit import TrainingSetup, fit
from robustvit.training.initial_model import initial_model
from robustvit.training.objectives import make_objective
from robustvit.training.recipe_choice import fitting_recipe, refuse_ignored
from robustvit.training.splits import split_for_training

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
    pretext: bool = False,
    skip_unreadable: bool = False,
    **keywords: Any,
) -> Checkpoint:
    """Train a classifier, or go on with the run in `out`, and return the finished checkpoint.

    Args:
        data: A Dataset of (image, label) pairs, a path or a name. By default, 8×8 digits.
        recipe: The name of a shipped recipe, or a YAML file. By default, one that fits the data.
        out: The checkpoint file.
        init: A checkpoint or a named model to start from. Co-teaching takes two.
        classes: The names of the outputs of `init`, if it does not store them.
        labels, label_column: A table of labels, and its column.
        pretext: Learn the jigsaw task alone, which needs no labels.
        skip_unreadable: Leave unreadable images out, instead of stopping.

    Keyword Args:
        jigsaw, epochs, ...: Any field of the recipe.
        seed: Seeds the first weights, the order of the images and their augmentation.
        device, precision, compile, micro_batch, workers: By default, whatever is fastest.
        tensorboard: A folder for TensorBoard's logs.
        progress: Show a progress bar.
    """
    options, overrides = split_training_keywords(keywords)
    overrides |= {"objective": "pretext"} if pretext else {}
    inits = as_list(init)
    if classes is not None and not inits:
        raise RobustvitError("--classes names the outputs of --init weights, and there are none")
    if data is None:
        log.info("No --data was given, so this trains on scikit-learn's 8×8 digits.")
        data = DataSource("digits", labels, label_column, named=True)
    source = data if isinstance(data, DataSource) else DataSource(data, labels, label_column)
    usual = recipe and read_recipe(recipe).loss.objective
    objective = str(overrides.get("objective", usual)).lower()
    if objective == "segmentation":
        raise RobustvitError("that recipe is for `robustvit segment train`")
    is_pretext = objective == "pretext"
    splits = split_for_training(source, needs_labels=not is_pretext).checked(skip_unreadable)
    recipe_name = recipe or fitting_recipe(source, splits, overrides, inits)
    chosen = read_recipe(recipe_name, overrides)
    splits = splits.balanced() if chosen.augmentation.balance_classes else splits
    outputs = () if is_pretext else splits.checked_classes()

    def set_up() -> TrainingSetup:
        described = model_settings(arch=overrides.get("arch"), classes=classes)
        initial = initial_model(chosen, outputs, splits.typical_shape, inits, described)
        refuse_ignored(overrides, chosen, initial.architecture, bool(inits))
        loader = partial(
            Batches, splits.train, outputs, initial.model.preprocessing, chosen, options.seed
        )
        objective, known = make_objective(initial, chosen), splits.inheriting(initial.ancestry)
        return TrainingSetup(recipe_name, initial, objective, known, loader, bool(inits))

    return fit(set_up, Path(out), options)
