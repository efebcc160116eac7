"""Find the models that transfer attacks are crafted on, fitting them where the classes are new."""

from collections.abc import Sequence
from typing import Any

from robustvit.data.image_set import ImageSet
from robustvit.data.label_spaces import imagenet_classes
from robustvit.data.preprocessing import LARGEST_SMALL_IMAGE
from robustvit.data.sources import Source
from robustvit.engine.runner import Runner
from robustvit.engine.suite import Cell, Suite
from robustvit.errors import RobustvitError
from robustvit.evaluation.model_input import fitted_to_images
from robustvit.models.architectures import SMALL_NETWORKS
from robustvit.models.classifier import Classifier
from robustvit.models.ensemble import ENSEMBLE, ensemble_of
from robustvit.models.loading import Model, check_names, load, load_all
from robustvit.models.registry import named_models
from robustvit.training.surrogates import fit_surrogate

# These say what the task is. A target's normalisation is its own affair.
SHARED_WITH_SURROGATES = frozenset({"arch", "classes", "size", "channels"})
SMALL_STAND_INS = {"vit-small": "small-vit", "resnet152": "small-resnet"}


def load_for_the_task(models: Sequence[Model], description: dict[str, Any]) -> list[Classifier]:
    """Models that help to attack the targets, with what `description` says of the task."""
    shared = {key: description[key] for key in description.keys() & SHARED_WITH_SURROGATES}
    return load_all(models, shared, optional=shared)


def check_surrogates(suite: Suite, named: Sequence[Model]) -> None:
    """Before any model loads."""
    if named and not suite.transfer:
        raise RobustvitError(f"--surrogate has no use: {suite.name} has no transfer cells")
    try:
        check_names([m for m in named or suite.settings.surrogates if m not in SMALL_NETWORKS])
    except RobustvitError as error:
        place = "--surrogate" if named else f"suite {suite.name}: surrogates"
        raise RobustvitError(f"{place}: {error}") from error


def choose_surrogates(
    suite: Suite,
    only: Sequence[str],
    named: Sequence[Model],
    targets: Sequence[Runner],
    source: Source,
    images: ImageSet,
    description: dict[str, Any],
    progress: bool,
    dry_run: bool,
    skip_unreadable: bool,
) -> tuple[list[Cell], list[Classifier]]:
    """The cells to run, and the surrogates that they need."""
    if not suite.transfer:
        return suite.cells((), only), []
    target = targets[0]
    is_imagenet = target.all_classes == imagenet_classes()
    is_small = max(target.model.preprocessing.size) <= LARGEST_SMALL_IMAGE and not is_imagenet
    defaults = [SMALL_STAND_INS.get(n, n) if is_small else n for n in suite.settings.surrogates]
    if not (wanted := list(named) or defaults):
        raise RobustvitError(f"{suite.name} has transfer cells; name a model with --surrogate")

    # Names are enough for --only, so nothing is downloaded or fitted for a cell that is left out.
    by_name: dict[str, Any] = {str(m): m for m in wanted if _is_stock(m)}
    own = [m for m in wanted if not _is_stock(m)]
    channels = target.model.preprocessing.channels
    by_name |= {m.name: m for m in (load_for_the_task(own, description) if own else ())}
    has_ensemble = suite.settings.ensemble and len(by_name) > 1
    cells = suite.cells([*by_name, *[ENSEMBLE] * has_ensemble], only)
    used = list(dict.fromkeys(cell.surrogate for cell in cells if cell.surrogate))
    needs_all = has_ensemble and ENSEMBLE in used
    needed = list(by_name) if needs_all else used
    if needed and any(set(other.classes) != set(target.classes) for other in targets):
        raise RobustvitError(
            "targets with different classes cannot share surrogates; run them apart"
        )

    surrogates = []
    for name in needed:
        model = by_name[name]
        if not _is_stock(model):
            model = fitted_to_images(model, images, target.model.preprocessing)
        else:
            backbone = None if name in SMALL_NETWORKS else _download(name)
            if backbone and is_imagenet:
                model = backbone.variant(suite.settings.surrogate_preprocessing)
            else:
                model = fit_surrogate(
                    name,
                    backbone,
                    target.model,
                    source,
                    target.device,
                    progress,
                    dry_run,
                    skip_unreadable,
                )
        if model.preprocessing.channels != channels and channels != 1:
            raise RobustvitError(f"surrogate {name} and {target.model.name} differ in channels")
        if model.weights_hash(False) in (other.model.weights_hash(False) for other in targets):
            model.description += ", the same weights as a target, so not a black box for that one"
        surrogates.append(model)
    together = [ensemble_of(surrogates, target.model.preprocessing)] if needs_all else []
    return cells, [model for model in surrogates if model.name in used] + together


def _is_stock(model: Model) -> bool:
    """A backbone that can be given a new head. The user's own files are taken as they are."""
    if not isinstance(model, str):
        return False
    entry = named_models().get(model)
    return not entry.file if entry else model in SMALL_NETWORKS or model.startswith("timm:")


def _download(name: str) -> Classifier:
    try:
        return load(name)
    except RobustvitError as error:
        problem = str(error).rstrip(". ")
        raise RobustvitError(
            f"surrogate {name}: {problem}. Name another with --surrogate"
        ) from error
