"""`robustvit.train`: choose the data, the recipe and the network of a classifier."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from robustvit.data.sources import Source
from robustvit.errors import RobustvitError
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.description import describe
from robustvit.settings import check_keys
from robustvit.training.batches import Batches
from robustvit.training.choosing import fitting_recipe, refuse_ignored
from robustvit.training.fitting import Plan, fit, split_settings
from robustvit.training.networks import starting_point
from robustvit.training.objectives import make_objective
from robustvit.training.recipe import Recipe, read_recipe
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
    seed: int = 0,
    **settings: Any,
) -> Checkpoint:
    """Train a model, or go on with the run in `out`, and return the finished checkpoint.

    `settings` are recipe fields, such as `jigsaw=True` or `epochs=5`, and the command's other
    options: `device`, `precision`, `compile`, `micro_batch`, `workers`, `tensorboard`, `progress`.
    `pretext` learns the jigsaw task alone.
    `classes` names the outputs of bare `init` weights. With `alone=True`, this process trains by
    itself even under torchrun.
    """
    options, overrides = split_settings(settings)
    overrides |= {"objective": "pretext"} if pretext else {}
    inits = [init] if isinstance(init, str | Path) else list(init)
    if classes is not None and not inits:
        raise RobustvitError("--classes names the outputs of --init weights, and there are none")
    if data is None:
        log.info("No --data was given, so this trains on scikit-learn's 8×8 digits.")
        data = Source("digits", labels, label_column, named=True)
    source = data if isinstance(data, Source) else Source(data, labels, label_column)
    check_keys(overrides, Recipe.__dataclass_fields__, "option")
    objective = str(overrides.get("objective", recipe and read_recipe(recipe).objective)).lower()
    if objective == "segmentation":
        raise RobustvitError("that recipe is for `robustvit segment train`")
    is_pretext = objective == "pretext"
    splits = split_for_training(source, needs_labels=not is_pretext).checked(skip_unreadable)
    recipe_name = recipe or fitting_recipe(source, splits, overrides, inits)
    chosen = read_recipe(recipe_name, overrides)
    splits = splits.balanced() if chosen.balance_classes else splits
    outputs = () if is_pretext else splits.checked_classes()

    def plan() -> Plan:
        described = describe({"arch": overrides.get("arch"), "classes": classes})
        start = starting_point(chosen, outputs, splits.typical_shape, inits, described)
        refuse_ignored(overrides, chosen, start.architecture, bool(inits))
        feed = partial(Batches, splits.train, outputs, start.model.preprocessing, chosen, seed)
        objective, known = make_objective(start, chosen), splits.inheriting(start.ancestry)
        return Plan(recipe_name, start, objective, known, feed, bool(inits))

    return fit(plan, Path(out), seed, **options)
