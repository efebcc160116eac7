"""The network that training starts from: new, pretrained, or from a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from timm.data import ImageNetInfo
from timm.layers import build_sincos2d_pos_embed, resample_abs_pos_embed
from torch import nn

from robustvit.data.preprocessing import Preprocessing
from robustvit.errors import RobustvitError
from robustvit.models.architectures import Architecture, timm_preprocessing
from robustvit.models.checkpoint import Checkpoint
from robustvit.models.classifier import Classifier, adjusted
from robustvit.models.loading import load, timm_name
from robustvit.models.nested import NestedPair
from robustvit.models.weights import Weights, read_file
from robustvit.training.recipe import Recipe

SWIN_22K_OUTPUTS = 21_841


@dataclass(frozen=True)
class Start:
    model: Classifier
    architecture: Architecture
    # One entry for each network: the jigsaw head that came with it, if any.
    jigsaw_heads: list[Weights | None]


def starting_point(
    recipe: Recipe, classes: tuple[str, ...], shape: tuple[int, int, int], init: Sequence[Path]
) -> Start:
    if recipe.objective != "co-teaching":
        if len(init) > 1:
            raise RobustvitError("only co-teaching takes two --init checkpoints")
        return _single(recipe, classes, shape, init[0] if init else None)
    if len(init) != 2:
        raise RobustvitError("co-teaching starts from two trained models; give --init twice")
    first, second = (_single(recipe, classes, shape, path) for path in init)
    if (first.architecture, first.model.preprocessing) != (
        second.architecture,
        second.model.preprocessing,
    ):
        raise RobustvitError(f"{init[0]} and {init[1]} differ in architecture or preprocessing")
    if first.architecture.family == "other":
        raise RobustvitError("co-teaching needs ViT or Swin checkpoints")
    pair = first.model.variant(network=NestedPair(first.model.network, second.model.network))
    architecture = replace(first.architecture, nested_pair=True)
    return Start(pair, architecture, first.jigsaw_heads + second.jigsaw_heads)


def _single(
    recipe: Recipe, classes: tuple[str, ...], shape: tuple[int, int, int], init: Path | None
) -> Start:
    donor = _donor(recipe, init)
    if donor:
        architecture, preprocessing = donor.architecture, donor.preprocessing
    else:
        architecture, preprocessing = _fresh(recipe, shape)
    changes = {"size": recipe.input_size, "crop_pct": recipe.crop_pct}
    preprocessing = adjusted(preprocessing, {k: v for k, v in changes.items() if v is not None})
    options = architecture.options | {"num_classes": len(classes)}
    if architecture.family != "other":
        options |= {"img_size": preprocessing.size, "drop_path_rate": recipe.drop_path}
    architecture = replace(architecture, options=options)

    network = architecture.build()
    if donor:
        _inherit(network, classes, donor)
    elif recipe.weight_init == "xavier":
        _xavier(network)
    if recipe.positions == "sincos" and architecture.family == "vit":
        if donor is None:
            _sincos(network)
        network.pos_embed.requires_grad_(False)
    return Start(
        Classifier(network, preprocessing, classes), architecture, [donor.jigsaw if donor else None]
    )


def _fresh(recipe: Recipe, shape: tuple[int, int, int]) -> tuple[Architecture, Preprocessing]:
    architecture = Architecture(timm_name(recipe.arch))
    is_own = architecture.name in ("small-vit", "small-resnet")
    if recipe.grid is None and not is_own:
        preprocessing, options = timm_preprocessing(architecture.name), dict[str, Any]()
    else:  # the images keep their own size, to the nearest that the grid divides
        grid = recipe.grid or 4
        sides = shape[1:] if recipe.input_size is None else (recipe.input_size,) * 2
        patch = tuple(max(round(side / grid), 1) for side in sides)
        size = tuple(side * grid for side in patch) if architecture.family == "vit" else sides
        if recipe.input_size and size != sides:
            raise RobustvitError(f"input_size {recipe.input_size} is not a multiple of grid {grid}")
        preprocessing = Preprocessing(size, shape[0], crop_pct=1.0, mean=(0.5,), std=(0.25,))
        options = {"in_chans": shape[0]} | (
            {"patch_size": patch} if architecture.family == "vit" else {}
        )
    widths = {"small-vit": ("embed_dim", "depth", "num_heads", "mlp_ratio")}
    options |= {
        k: getattr(recipe, k) for k in widths.get(architecture.name, ()) if getattr(recipe, k)
    }
    if architecture.name == "small-resnet":
        options["width"] = max(shape[1] // 2, 8)
    return replace(architecture, options=options), preprocessing


def _donor(recipe: Recipe, init: Path | None) -> Checkpoint | None:
    name = timm_name(recipe.arch)
    if init is not None:
        if not init.is_file():
            raise RobustvitError(f"--init {init}: no such file")
        content = read_file(init)
        if Checkpoint.describes(content):
            checkpoint = Checkpoint.parse(content, init)
            if checkpoint.architecture.nested_pair:
                raise RobustvitError(f"{init} holds two networks, and cannot start a run")
            return checkpoint
        model = load(init, arch=name)
    elif recipe.pretrained:
        model = load(f"timm:{name}")
    else:
        return None
    classes = model.classes
    if len(classes) == SWIN_22K_OUTPUTS and name.startswith("swin"):
        # Swin's authors pick their 1,000 rows by position in this list, not in timm's 22k list.
        classes = tuple(sorted(ImageNetInfo("imagenet-21k-goog").label_names()))[: len(classes)]
    weights = model.network.state_dict()
    return Checkpoint(weights, Architecture(name), classes, model.preprocessing)


def _inherit(network: Any, classes: tuple[str, ...], donor: Checkpoint) -> None:
    """Copy the backbone, resize its positions, and keep the head's rows for known classes."""
    head = network.get_classifier()
    prefix = next(name for name, part in network.named_modules() if part is head) + "."
    weights = {key: value for key, value in donor.model.items() if not key.startswith(prefix)}
    if "pos_embed" in weights and weights["pos_embed"].shape != network.pos_embed.shape:
        patch = network.patch_embed.patch_size
        weights["pos_embed"] = resample_abs_pos_embed(
            weights["pos_embed"],
            list(network.patch_embed.grid_size),
            [side // step for side, step in zip(donor.preprocessing.size, patch, strict=True)],
            num_prefix_tokens=0 if network.no_embed_class else network.num_prefix_tokens,
        )
    row_of = {name: row for row, name in enumerate(donor.classes)}
    known = [at for at, name in enumerate(classes) if name in row_of]
    for key, fresh in head.state_dict().items():
        rows = weights[prefix + key] = fresh.clone()
        if known:
            rows[known] = donor.model[prefix + key][[row_of[classes[at]] for at in known]]
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise RobustvitError(f"the starting weights do not fit: {cause}") from error


def _xavier(network: nn.Module) -> None:
    for name, part in network.named_modules():
        if isinstance(part, nn.Linear) or name == "patch_embed.proj":
            weight: Any = part.weight
            nn.init.xavier_uniform_(weight.view(len(weight), -1))


def _sincos(vit: Any) -> None:
    table = build_sincos2d_pos_embed(list(vit.patch_embed.grid_size), dim=vit.embed_dim)
    with torch.no_grad():
        vit.pos_embed.zero_()[0, -len(table) :] = table
