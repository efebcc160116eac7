"""Turn what the user typed as a target or surrogate into a Classifier."""

import re
from collections.abc import Collection, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from torch import nn

from robustvit.data.label_spaces import classes_for
from robustvit.data.preprocessing import Preprocessing
from robustvit.devices import private_generators
from robustvit.errors import RobustvitError, first_line, some_of, suggestion
from robustvit.imports import code_hash, import_object
from robustvit.models.architectures import Architecture, timm_head_names, timm_preprocessing
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.classifier import Classifier, adjusted
from robustvit.models.description import (
    KEYS,
    PREPROCESSING_KEYS,
    Description,
    class_names,
    describe,
    refuse_unused,
    split_own_settings,
)
from robustvit.models.registry import downloaded_file, named_models
from robustvit.models.weights import find_weights, load_weights, read_file

Model = str | Path | nn.Module


def load(model: Model, **description: Any) -> Classifier:
    """A module from [0,1] images to logits.

    `model` is a checkpoint file, a name in checkpoints.yaml, `timm:NAME`,
    `package.module:function` or a module. The keywords `arch`, `ema`, `classes`, `size`,
    `channels`, `mean` and `std` describe a model that does not describe itself.
    """
    return load_all([model], describe(description))[0]


def load_all(
    models: Sequence[Model], shared: Description, optional: Collection[str] = ()
) -> list[Classifier]:
    """Models under distinct names. A shared setting must serve one, unless it is `optional`."""
    if not models:
        raise RobustvitError("no model was given")
    loaded, typed, unused = [], [], set(shared) - set(optional)
    for model in models:
        name, own = None, Description()
        if isinstance(model, str) and not Path(model).exists():
            model, own = split_own_settings(model)
            if not Path(model).exists() and re.match(r"[^=/]+=.", model):
                name, model = model.split("=", 1)
        with private_generators(0):  # building a network draws its first weights
            found, takes = _open(model, shared | own)
        refuse_unused(set(own) - takes, found.name)
        unused -= takes
        given = {key: value for key, value in (shared | own).items() if key in takes}
        classes = class_names(given["classes"]) if "classes" in given else found.classes
        preprocessing = {key: given[key] for key in given.keys() & PREPROCESSING_KEYS}
        found = found.variant(preprocessing, classes=classes, name=name or found.name)
        loaded.append(found if isinstance(model, nn.Module) else found.eval())
        typed.append(None if name or isinstance(model, nn.Module) else str(model))
    refuse_unused(unused, some_of(model.name for model in loaded))

    names = [model.name for model in loaded]
    for position, (found, path) in enumerate(zip(loaded, typed, strict=True)):
        if names.count(names[position]) > 1:
            found.name = path or f"{found.name}-{position + 1}"
    names = [model.name for model in loaded]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise RobustvitError(f"{some_of(repeated)} is given twice; NAME=MODEL tells two apart")
    return loaded


def _open(model: Model, description: Description) -> tuple[Classifier, Set[str]]:
    """The model, and the settings that apply to it."""
    if isinstance(model, nn.Module):
        return _from_module(model, type(model).__name__, "a module in memory")
    if not isinstance(model, str | Path):
        raise RobustvitError(
            f"a model is an nn.Module, a path or a name, not a {type(model).__name__}"
        )
    typed, models, path = str(model), named_models(), Path(model).expanduser()
    if entry := models.get(typed):
        if entry.timm:
            return _pretrained(entry.timm).variant(entry.preprocessing, name=typed), set()
        released = {"arch": entry.arch, "ema": description.get("ema")}
        found, _ = _from_file(downloaded_file(typed), released)
        return found.variant(entry.preprocessing, name=typed), {"ema"}
    if path.is_file():
        return _from_file(path, description)
    if typed.startswith("timm:"):
        return _pretrained(typed.removeprefix("timm:")).variant(name=typed), set()
    if re.fullmatch(r"[\w.]+:\w+", typed):
        return _from_function(typed)
    if path.is_dir():
        raise RobustvitError(f"{typed} is a folder; name the checkpoint inside it")
    if path.suffix or "/" in typed:
        raise RobustvitError(f"{typed}: no such file")
    raise RobustvitError(f"{typed} is neither a file nor a model; {suggestion(typed, models)}")


def _from_module(module: nn.Module, name: str, description: str) -> tuple[Classifier, Set[str]]:
    if isinstance(module, Classifier):
        return module.variant(), set()
    found = Classifier(module, Preprocessing(), name=name, description=description)
    return found, KEYS - {"arch", "ema"}


def _pretrained(name: str) -> Classifier:
    preprocessing = timm_preprocessing(name)
    network = Architecture(name).build(pretrained=True)
    full_name = ".".join(filter(None, map(network.pretrained_cfg.get, ("architecture", "tag"))))
    if not network.num_classes:
        raise RobustvitError(f"timm's {full_name} has no classification head")
    classes = classes_for(network.num_classes)
    return Classifier(network, preprocessing, classes, description=f"timm's {full_name}")


def timm_name(arch: str) -> str:
    """`deit-small` and its like stand for their timm names."""
    entry = named_models().get(arch)
    return (entry.timm or entry.arch or arch) if entry else arch.removeprefix("timm:")


def _from_file(path: Path, description: Description) -> tuple[Classifier, Set[str]]:
    content, ema = read_file(path), bool(description.get("ema"))
    if Checkpoint.describes(content):
        return Checkpoint.parse(content, path).classifier(path, ema), {"ema"}
    found = foreign_checkpoint(content, path, description)
    network = found.architecture.build()
    load_weights(network, found.model, path)
    about = f"{found.architecture.name} {'EMA ' * ema}weights" + ", jigsaw head unused" * bool(
        found.jigsaw
    )
    return Classifier(
        network, found.preprocessing, found.classes, name=path.name, description=about
    ), KEYS


def foreign_checkpoint(
    content: Mapping[str, Any], path: Path, description: Description
) -> Checkpoint:
    """Another program's weights, with timm's defaults for all that the user has not said."""
    weights = find_weights(content, path, bool(description.get("ema")))
    if not description.get("arch"):
        raise RobustvitError(f"{path} holds bare weights; name their architecture with --arch")
    arch = timm_name(description["arch"])
    stated = {key: description[key] for key in description.keys() & PREPROCESSING_KEYS}
    usual = timm_preprocessing(arch)
    if (
        "channels" in stated
        and not stated.keys() >= {"mean", "std"}
        and int(stated["channels"]) != usual.channels
    ):
        raise RobustvitError(
            f"timm's normalisation does not fit those channels of {path}; give --mean and --std"
        )
    preprocessing = adjusted(usual, stated)
    jigsaw = {k.removeprefix("jigsaw."): v for k, v in weights.items() if k.startswith("jigsaw.")}
    weights = {key: value for key, value in weights.items() if not key.startswith("jigsaw.")}
    heads = (f"{head}.weight" for head in (*timm_head_names(arch), "head"))
    outputs = next((len(weights[head]) for head in heads if head in weights), 1000)
    architecture = Architecture(arch, {"num_classes": outputs, "in_chans": preprocessing.channels})
    if architecture.family != "other":
        architecture.options["img_size"] = preprocessing.size
    return Checkpoint(
        weights, architecture, classes_for(outputs), preprocessing, jigsaw=jigsaw or None
    )


def _from_function(typed: str) -> tuple[Classifier, Set[str]]:
    function = import_object(typed)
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
