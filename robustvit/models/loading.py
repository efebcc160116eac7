"""Turn what the user typed as a target or surrogate into a Classifier."""

import re
from collections.abc import Callable, Collection, Sequence, Set
from functools import partial, reduce
from operator import or_
from pathlib import Path
from typing import Any

from torch import nn

from robustvit.data.copies import KnownImages
from robustvit.data.label_spaces import classes_for
from robustvit.data.preprocessing import Preprocessing
from robustvit.devices import private_generators
from robustvit.errors import RobustvitError, first_line, some_of, suggestion
from robustvit.imports import code_hash, import_object
from robustvit.models.architectures import Architecture, timm_preprocessing
from robustvit.models.classifier import Classifier, with_origin
from robustvit.models.description import (
    KEYS,
    PREPROCESSING_KEYS,
    Description,
    class_names,
    describe,
    parse_model,
    refuse_unused,
)
from robustvit.models.foreign import Foreign, open_checkpoint
from robustvit.models.registry import Entry, file_of, named_models

Model = str | Path | nn.Module
# A model, and the settings that apply to it.
Opened = tuple[Classifier, Set[str]]


def load(model: Model, **description: Any) -> Classifier:
    """A module from [0,1] images to logits.

    `model` is a checkpoint file, a name in checkpoints.yaml, `timm:NAME`,
    `package.module:function` or a module. The keywords `arch`, `ema`, `weights_key`, `classes`,
    `size`, `channels`, `mean` and `std` describe a model that does not describe itself.
    """
    return load_all([model], describe(description))[0]


def check_names(models: Sequence[Model]) -> None:
    """A slip in the last name must not wait for the others to download."""
    for model in models:
        _opener(parse_model(model)[1])


def load_all(
    models: Sequence[Model], shared: Description, optional: Collection[str] = ()
) -> list[Classifier]:
    """Models under distinct names. A shared setting must serve one, unless it is `optional`."""
    if not models:
        raise RobustvitError("no model was given")
    parsed = [parse_model(model) for model in models]
    openers = [_opener(model) for _, model, _ in parsed]  # checks every name before any loads
    loaded, typed, unused = [], [], set(shared) - set(optional)
    for (name, model, own), opener in zip(parsed, openers, strict=True):
        with private_generators(0):  # building a network draws its first weights
            found, takes = opener(shared | own)
        refuse_unused(set(own) - takes, found.name)
        unused -= takes
        given = {key: value for key, value in (shared | own).items() if key in takes}
        if "classes" in given:
            origins = found.origins | {"classes": "stated"}
            found = found.variant(classes=class_names(given["classes"]), origins=origins)
        found = found.stating({key: given[key] for key in given.keys() & PREPROCESSING_KEYS})
        found.name = name or found.name
        loaded.append(found if isinstance(model, nn.Module) else found.eval())
        typed.append(None if name or isinstance(model, nn.Module) else str(model))
    refuse_unused(unused, some_of(model.name for model in loaded))
    tell_apart(loaded, typed)
    return loaded


def tell_apart(loaded: Sequence[Classifier], typed: Sequence[str | None]) -> None:
    """Rename namesakes to what was typed for them, or else by their position."""
    names = [model.name for model in loaded]
    for position, (found, path) in enumerate(zip(loaded, typed, strict=True)):
        if names.count(names[position]) > 1:
            found.name = path or f"{found.name}-{position + 1}"
    names = [model.name for model in loaded]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise RobustvitError(f"{some_of(repeated)} is given twice; NAME=MODEL tells two apart")


def _opener(model: Model) -> Callable[[Description], Opened]:
    if isinstance(model, nn.Module):
        return lambda _: _from_module(model, type(model).__name__, "a module in memory")
    if not isinstance(model, str | Path):
        raise RobustvitError(
            f"a model is an nn.Module, a path or a name, not a {type(model).__name__}"
        )
    typed, models, path = str(model), named_models(), Path(model).expanduser()
    if entry := models.get(typed):
        return _from_entry(typed, entry)
    if path.is_file():
        return partial(_from_file, path)
    if typed.startswith("timm:"):
        return _from_entry(typed, Entry(timm=typed.removeprefix("timm:") or typed))
    if re.fullmatch(r"[\w.]+:\w+", typed):
        return partial(_from_function, typed, import_object(typed))
    if path.is_dir():
        raise RobustvitError(f"{typed} is a folder; name the checkpoint inside it")
    if path.suffix or "/" in typed:
        raise RobustvitError(f"{typed}: no such file")
    raise RobustvitError(f"{typed} is neither a file nor a model; {suggestion(typed, models)}")


def _from_entry(name: str, entry: Entry) -> Callable[[Description], Opened]:
    if timm := entry.timm:
        usual = timm_preprocessing(timm)
        stated = entry.preprocessing
        return lambda _: (_pretrained(timm, usual).stating(stated).variant(name=name), set())
    path = file_of(name, entry)

    def open_entry(description: Description) -> Opened:
        ema = {"ema": True} if description.get("ema") else {}
        found, takes = _from_file(path, ema | entry.preprocessing | entry.description)
        refuse_unused(entry.description.keys() - takes, name)
        return found.stating(entry.preprocessing).variant(name=name), {"ema"}

    return open_entry


def _from_module(module: nn.Module, name: str, description: str) -> Opened:
    if isinstance(module, Classifier):
        return module.variant(), set()
    takes = PREPROCESSING_KEYS | {"classes"}
    found = Classifier(module, Preprocessing(), name=name, description=description)
    # A defence around a checkpoint does not make its training images new.
    inner = [m.training_data for m in module.modules() if isinstance(m, Classifier)]
    if records := list(filter(None, inner)):
        known = reduce(or_, map(KnownImages.seen_in_training, records))
        found.training_data = records[0] | known.as_record()
    return found.variant(origins=with_origin(takes, "assumed"), is_plain_module=True), takes


def _pretrained(name: str, preprocessing: Preprocessing) -> Classifier:
    network = Architecture(name).build(pretrained=True)
    full_name = ".".join(filter(None, map(network.pretrained_cfg.get, ("architecture", "tag"))))
    if not network.num_classes:
        raise RobustvitError(f"timm's {full_name} has no classification head")
    classes = classes_for(network.num_classes)
    return Classifier(network, preprocessing, classes, description=f"timm's {full_name}")


def _from_file(path: Path, description: Description) -> Opened:
    checkpoint = open_checkpoint(path, description)
    found = checkpoint.classifier(path, bool(description.get("ema")))
    return found, KEYS if isinstance(checkpoint, Foreign) else {"ema"}


def _from_function(typed: str, function: Any, description: Description) -> Opened:
    try:
        network = function()
    except Exception as error:  # the user's own code
        raise RobustvitError(
            f"{typed} raised {type(error).__name__}: {first_line(error)}"
        ) from error
    if not isinstance(network, nn.Module):
        raise RobustvitError(f"{typed} returned a {type(network).__name__}, not an nn.Module")
    found, takes = _from_module(network, typed, "a function")
    code = code_hash(typed, [function, *map(type, network.modules())])
    return found.variant(name=typed, code_hash=code), takes
