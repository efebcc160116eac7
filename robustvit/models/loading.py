"""Turn what the user typed as a target or surrogate into a Classifier."""

import hashlib
import inspect
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import nn

from robustvit.data.label_spaces import imagenet_classes, placeholders
from robustvit.data.preprocessing import Preprocessing
from robustvit.devices import private_randomness
from robustvit.errors import RobustvitError, first_line, some_of, suggestion
from robustvit.files import read_text
from robustvit.models.architectures import Architecture, timm_preprocessing
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.classifier import Classifier, adjusted
from robustvit.models.registry import download_place, named_models
from robustvit.models.weights import Weights, find_weights, load_weights, read_file

Model = str | Path | nn.Module


def load(
    model: Model,
    *,
    arch: str | None = None,
    ema: bool = False,
    classes: str | Path | Sequence[str] | None = None,
    **preprocessing: Any,
) -> Classifier:
    """A module from [0,1] images to logits.

    `model` is a checkpoint file, a name in checkpoints.yaml, `timm:NAME`,
    `package.module:function` or a module. `arch`, `classes` and the preprocessing keywords
    (`size`, `channels`, `mean`, `std`, …) describe a model that does not describe itself.
    """
    if isinstance(model, Classifier):
        return model.variant()
    if isinstance(model, nn.Module):
        name = type(model).__name__
        found = Classifier(model, Preprocessing(), name=name, description="a module in memory")
        return _described(found, classes, preprocessing)
    with private_randomness(0):  # building a network draws its first weights
        found, describes_itself = _open(str(model), arch, preprocessing.get("size"), ema)
    return (found if describes_itself else _described(found, classes, preprocessing)).eval()


def _open(typed: str, arch: str | None, size: Any, ema: bool) -> tuple[Classifier, bool]:
    models = named_models()
    if typed in models:
        entry = models[typed]
        if entry.timm:
            found = _pretrained(entry.timm)
        elif download_place(typed).is_file():
            found, _ = _from_file(download_place(typed), entry.arch, None, ema)
        else:
            raise RobustvitError(
                f"{typed} is downloaded by hand: open {entry.link} "
                f"and save the file as {download_place(typed)}"
            )
        return found.variant(entry.preprocessing, name=typed), True
    if Path(typed).expanduser().is_file():
        return _from_file(Path(typed).expanduser(), arch, size, ema)
    if typed.startswith("timm:"):
        return _pretrained(typed.removeprefix("timm:")).variant(name=typed), True
    if re.fullmatch(r"[\w.]+:\w+", typed):
        return _from_function(typed), False
    if Path(typed).suffix or "/" in typed:
        raise RobustvitError(f"{typed}: no such file")
    raise RobustvitError(f"{typed} is neither a file nor a model; {suggestion(typed, models)}")


def _described(model: Classifier, classes: Any, preprocessing: dict[str, Any]) -> Classifier:
    if isinstance(classes, str | Path):
        lines = read_text(Path(classes), most_bytes=16 << 20).splitlines()
        classes = [line.strip() for line in lines if line.strip()]
    given = {key: value for key, value in preprocessing.items() if value is not None}
    return model.variant(given, classes=tuple(classes or model.classes))


def classes_for(outputs: int) -> tuple[str, ...]:
    """What a model is taken to predict when nothing names its classes."""
    return imagenet_classes() if outputs == 1000 else placeholders(outputs)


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


def _from_file(path: Path, arch: str | None, size: Any, ema: bool) -> tuple[Classifier, bool]:
    content = read_file(path)
    if Checkpoint.describes(content):
        return Checkpoint.parse(content, path).classifier(path, ema), True
    weights = find_weights(content, path, ema)
    if arch is None:
        raise RobustvitError(f"{path} holds bare weights; name their architecture with --arch")
    arch = timm_name(arch)
    preprocessing = timm_preprocessing(arch)
    # The authors' jigsaw head plays no part in classifying.
    branch = [key for key in weights if key.startswith("jigsaw.")]
    weights = {key: value for key, value in weights.items() if key not in branch}
    outputs = _outputs(weights)
    options = {"num_classes": outputs} | (
        {"img_size": adjusted(preprocessing, {"size": size}).size}
        if size and "pos_embed" in weights
        else {}
    )
    network = Architecture(arch, options).build()
    load_weights(network, weights, path)
    description = f"{arch} {'EMA ' * ema}weights" + (", jigsaw head unused" if branch else "")
    found = Classifier(
        network, preprocessing, classes_for(outputs), name=path.name, description=description
    )
    return found, False


def _outputs(weights: Weights) -> int:
    heads = ("head", "head.fc", "fc", "classifier")
    return next((len(weights[f"{h}.weight"]) for h in heads if f"{h}.weight" in weights), 1000)


def _from_function(typed: str) -> Classifier:
    module_name, function_name = typed.split(":")
    if "" not in sys.path:  # an installed command, unlike `python -m`, leaves this folder out
        sys.path.append("")
    try:
        module = import_module(module_name)
        network = getattr(module, function_name)()
    except Exception as error:  # the user's own code
        raise RobustvitError(
            f"{typed} raised {type(error).__name__}: {first_line(error)}"
        ) from error
    if not isinstance(network, nn.Module):
        raise RobustvitError(f"{typed} returned a {type(network).__name__}, not an nn.Module")
    if isinstance(network, Classifier):
        return network.variant(name=typed)
    code_hash = _code_hash([module, *(inspect.getmodule(type(m)) for m in network.modules())])
    return Classifier(
        network, Preprocessing(), name=typed, description="a function", code_hash=code_hash
    )


def _code_hash(modules: list[Any]) -> str:
    """The same weights under edited code are another model."""
    libraries = ("torch", "torchvision", "timm", "robustvit")
    files = {
        module.__file__
        for module in modules
        if getattr(module, "__file__", None) and module.__name__.split(".")[0] not in libraries
    }
    hashes = sorted(hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files)
    return "".join(hashes)


def load_all(models: Sequence[Model], **description: Any) -> list[Classifier]:
    """Models under distinct names. `NAME=MODEL` chooses a name."""
    loaded, paths = [], []
    for model in models:
        name = None
        if isinstance(model, str) and not Path(model).exists() and re.match(r"[^=/]+=.", model):
            name, model = model.split("=", 1)
        found = load(model, **description)
        loaded.append(found.variant(name=name) if name else found)
        paths.append(None if name or isinstance(model, nn.Module) else str(model))
    names = [model.name for model in loaded]
    for position, (found, path) in enumerate(zip(loaded, paths, strict=True)):
        if names.count(names[position]) > 1:
            found.name = path or f"{found.name}-{position + 1}"
    names = [model.name for model in loaded]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise RobustvitError(f"{some_of(repeated)} is given twice")
    return loaded
