"""Load the models that a user has named, from whichever source each belongs to."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from robustvit.config.named_models import timm_name
from robustvit.config.options import ModelSettings, model_settings
from robustvit.config.preprocessing import PREPROCESSING_KEYS
from robustvit.data.labels.classes import class_names
from robustvit.errors import RobustvitError, some_of
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.classifier import Classifier
from robustvit.models.importers.imported import ImportedCheckpoint
from robustvit.models.sources.base import find_source
from robustvit.models.specs import ModelSpec, parse_model, refuse_unused
from robustvit.utils.devices import private_generators

log = logging.getLogger(__name__)


def load(model: ModelSpec, **settings: Any) -> Classifier:
    """Load a model as a module from [0,1] images to logits, in evaluation mode.

    Args:
        model: A checkpoint file, a name from `robustvit list`, "timm:NAME", "torchvision:NAME",
            "hf:OWNER/NAME", a transformers folder, "package.module:function", a function from
            images to scores or labels, or an nn.Module, whose mode is left as it is.

    Keyword Args:
        arch: The architecture of a file that does not name it.
        weights_key: Which of several networks in a file to take.
        ema: Take a checkpoint's EMA weights.
        classes: The names of the outputs, as a list or a text file, or else their count.
        size, channels: The input's height and width, and its number of channels.
        mean, std: The normalisation that the network expects.
        crop_pct, crop_mode, interpolation: How a picture is brought to the input's size.
    """
    return load_all([model], model_settings(**settings))[0]


def load_all(
    models: Sequence[ModelSpec], shared: ModelSettings, optional: Collection[str] = ()
) -> list[Classifier]:
    """Models under distinct names. A `shared` setting must apply to one or be `optional`."""
    if not models:
        raise RobustvitError("no model was given")
    specs = [parse_model(model) for model in models]
    sources = [find_source(spec.model) for spec in specs]  # checks every name before any loads
    loaded, typed, unused = [], [], set(shared) - set(optional)
    for (name, model, own), source in zip(specs, sources, strict=True):
        with private_generators(0):  # building a network draws its first weights
            found, applying = source.load(shared | own)
        refuse_unused(own.keys() - applying, found.name)
        unused -= set(applying)
        given = {key: value for key, value in (shared | own).items() if key in applying}
        if "classes" in given:
            origins = found.origins | {"classes": "stated"}
            found = found.variant(classes=class_names(given["classes"]), origins=origins)
        found = found.stating({key: given[key] for key in given.keys() & PREPROCESSING_KEYS})
        found.name = name or found.name
        loaded.append(found if callable(model) else found.eval())
        typed.append(None if name or callable(model) else str(model))
    refuse_unused(unused, some_of(model.name for model in loaded))
    tell_apart(loaded, typed)
    return loaded


def load_checkpoint(
    given: str | Path, shared: ModelSettings, must_apply: bool = False
) -> tuple[str, Checkpoint]:
    """A model's name and checkpoint. With `must_apply`, unused `shared` settings are refused."""
    name, model, own = parse_model(given)
    source = find_source(model)
    name, found = name or source.title, source.checkpoint(shared | own)
    if found.architecture.is_torchvisions:
        raise RobustvitError(f"{name} is a torchvision network; this takes one of timm's")
    if isinstance(found, ImportedCheckpoint):
        log.info(
            "%s", found.classifier(Path(name)).variant(name=name).account
        )  # checks the weights
        return name, found
    refuse_unused(own.keys() | (shared.keys() if must_apply else set()), name)
    arch = found.architecture.name
    if not source.is_published and timm_name(shared.get("arch", arch)) != arch:
        raise RobustvitError(f"{model} is a {arch}; leave out --arch")
    return name, found


def tell_apart(loaded: Sequence[Classifier], typed: Sequence[str | None]) -> None:
    """Rename namesakes to what was typed for them, or else by their position."""
    names = [model.name for model in loaded]
    for position, (found, path) in enumerate(zip(loaded, typed, strict=True)):
        if names.count(names[position]) > 1:
            found.name = path or f"{found.name}-{position + 1}"
    names = [model.name for model in loaded]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise RobustvitError(f"{some_of(repeated)} is given twice; NAME=MODEL tells two apart")
