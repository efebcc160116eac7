"""`robustvit.train`: one classifier, from its data to its checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robustvit.models.checkpoint import Checkpoint
from robustvit.training.fit import fit
from robustvit.training.planner import Planner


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
        recipe: The name of a shipped recipe, a YAML file, or a checkpoint whose recipe is
            taken. By default, one that fits the data.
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
    planner = Planner(
        data,
        recipe=recipe,
        init=init,
        classes=classes,
        labels=labels,
        label_column=label_column,
        pretext=pretext,
        skip_unreadable=skip_unreadable,
        **keywords,
    )
    return fit(planner.plan(Path(out), {}, planner.options.seed))
