"""Another program's checkpoint as one of ours, with an account of all that was assumed."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from robustvit.data.label_spaces import classes_for
from robustvit.data.preprocessing import Preprocessing
from robustvit.errors import RobustvitError, some_of
from robustvit.models.architectures import OPTIONS, Architecture, timm_preprocessing
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.classifier import Classifier
from robustvit.models.description import PREPROCESSING_KEYS, Description, class_names
from robustvit.models.layouts import find_network
from robustvit.models.recognition import fitting_architectures, shaped_like
from robustvit.models.registry import timm_name
from robustvit.models.saved_settings import SavedSettings, saved_settings
from robustvit.models.unpickling import read_file
from robustvit.models.weights import Weights, under
from robustvit.settings import build, convert


@dataclass
class Foreign(Checkpoint):
    account: str = ""
    remarks: tuple[str, ...] = ()

    def classifier(self, path: Path, ema: bool = False) -> Classifier:
        # The EMA weights, if they were asked for, are already the ones in `model`.
        return super().classifier(path).variant(description=self.account, remarks=self.remarks)


def open_checkpoint(path: Path, description: Description) -> Checkpoint:
    content = read_file(path)
    if Checkpoint.describes(content):
        return Checkpoint.parse(content, path)
    found = _single(content, path, description)
    if description.keys() & {"peer", "features"}:
        return _pair(found, path, description)
    if re.fullmatch(r"netBest[12]", path.stem):
        remark = (
            f"{path.name} is one network of a co-taught pair, with all its features; "
            "::peer=FILE::features=N measures the pair."
        )
        return replace(found, remarks=(*found.remarks, remark))
    return found


def _single(content: Mapping[str, Any], path: Path, description: Description) -> Foreign:
    stored, unused = find_network(
        content, path, bool(description.get("ema")), description.get("weights_key")
    )
    jigsaw = under(stored.weights, "jigsaw.")
    weights = {k: v for k, v in stored.weights.items() if not k.startswith("jigsaw.")}
    saved = saved_settings(content, bool(jigsaw))
    stated = {key: description[key] for key in description.keys() & PREPROCESSING_KEYS}
    if saved.is_unclear and not stated.keys() >= {"mean", "std"}:
        raise RobustvitError(
            f"{path} stores a mean and std, but several or not as plain numbers; "
            "give --mean and --std"
        )
    known = saved.preprocessing | stated
    size = None
    if "size" in known:
        size = build(Preprocessing, {"size": known["size"]}, f"{path}: preprocessing").size

    arch, how = _architecture_name(description.get("arch"), saved, weights, size, path)
    architecture = shaped_like(arch, weights, size)
    if unknown := [key for key in saved.model_options if key not in OPTIONS]:
        raise RobustvitError(
            f"{path} was built with {some_of(unknown)}, which its tensors do not show; "
            "load it in a function, and name that as package.module:function"
        )
    architecture.options.update(saved.model_options)
    preprocessing = _preprocessing(architecture, known, path)

    outputs = architecture.options["num_classes"]
    classes = class_names(description.get("classes", classes_for(outputs)))
    if len(classes) != outputs:
        raise RobustvitError(f"{path} has {outputs} outputs, but {len(classes)} classes are named")

    origin = "as given" if "mean" in stated else "by the file"
    account = [
        f"{arch}{how}",
        "EMA " * stored.is_ema + "weights" + f" under {stored.key}" * bool(stored.key),
        f"normalisation {origin if 'mean' in known else 'assumed from timm'}",
    ]
    if unused := unused + ["the jigsaw head"] * bool(jigsaw):
        account.append(f"unused: {some_of(unused, 8)}")
    remarks: tuple[str, ...] = ()
    if saved.arch and saved.arch.split(".")[0] != arch.split(".")[0]:
        remarks = (f"{path.name} was read as {arch}, although it names {saved.arch}.",)
    return Foreign(
        weights,
        architecture,
        classes,
        preprocessing,
        jigsaw=jigsaw or None,
        account=", ".join(account),
        remarks=remarks,
    )


def _architecture_name(
    given: str | None,
    saved: SavedSettings,
    weights: Weights,
    size: tuple[int, ...] | None,
    path: Path,
) -> tuple[str, str]:
    """timm's name, and how it is known."""
    if given:
        return timm_name(given), ""
    if saved.arch:
        return saved.arch, " as the file says"
    names = fitting_architectures(weights, size)
    if saved.is_deit:  # DeiT and ViT have the same tensors, and different normalisations
        names = [name for name in names if name.startswith("deit")] or names
    if len(names) == 1:
        return names[0], " by its tensors"
    if names:
        raise RobustvitError(
            f"the tensors of {path} fit {some_of(names, 8)}, which compute or normalise "
            "differently; say which with --arch"
        )
    raise RobustvitError(
        f"the tensors of {path} ({some_of(weights, 3)}) fit none of timm's architectures. "
        "With --arch, the ones that differ are named; package.module:function loads any model"
    )


def _preprocessing(architecture: Architecture, known: dict[str, Any], path: Path) -> Preprocessing:
    usual, options = timm_preprocessing(architecture.name), architecture.options
    if options["in_chans"] != usual.channels and not known.keys() >= {"mean", "std"}:
        raise RobustvitError(
            f"timm's normalisation does not fit the one channel of {path}; give --mean and --std"
        )
    shape = {"channels": options["in_chans"], "size": options.get("img_size", usual.size)}
    return build(Preprocessing, asdict(usual) | shape | known, f"{path}: preprocessing")


def _pair(first: Foreign, path: Path, description: Description) -> Foreign:
    """The authors keep a co-taught pair in two files, and its count of features in neither."""
    if not description.keys() >= {"peer", "features"}:
        raise RobustvitError(f"{path}: a co-taught pair needs both peer and features")
    peer = Path(description["peer"]).expanduser()
    if not peer.is_file():
        raise RobustvitError(f"{peer}: no such file")
    second = _single(read_file(peer), peer, description | {"arch": first.architecture.name})
    if first.architecture.family != "vit":
        raise RobustvitError(f"{path}: a co-taught pair is two ViTs")
    kept = convert(description["features"], int, f"{path}: features")
    if not 1 <= kept <= (width := first.model["patch_embed.proj.weight"].shape[0]):
        raise RobustvitError(f"{path}: features is a count from 1 to {width}")
    weights = {
        f"nets.{at}.{key}": value
        for at, member in enumerate((first, second))
        for key, value in member.model.items()
    }
    return replace(
        first,
        model=weights | {"kept_features": torch.tensor(kept)},
        architecture=replace(first.architecture, nested_pair=True),
        account=f"{first.account}; averaged with {peer.name} at {kept} features",
    )
