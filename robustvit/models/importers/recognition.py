"""Which of timm's architectures a set of tensors fits, and what they say about its shape."""

import math
import os
import re
import warnings
from contextlib import suppress
from functools import cache
from typing import Any

import timm
import torch
from torch import Tensor, nn

from robustvit.data.image_set import natural_order
from robustvit.errors import RobustvitError
from robustvit.models import torchvision_models
from robustvit.models.architectures import Architecture
from robustvit.models.weights import Weights, misfits, under

# Some constructors make a parameter and then replace it.
MAX_STRAY_PARAMETERS = 4


@cache
def first_and_last_layers() -> dict[str, tuple[str, str]]:
    """For each architecture, the names of its first convolution's and its head's weights."""

    def weight_of(layers: Any) -> str:
        return f"{layers[0] if layers and not isinstance(layers, str) else layers}.weight"

    configs = {name: timm.get_pretrained_cfg(name) for name in timm.list_models()}
    return {n: (weight_of(c.first_conv), weight_of(c.classifier)) for n, c in configs.items() if c}


def shaped_like(name: str, weights: Weights, size: tuple[int, ...] | None) -> Architecture:
    """`name` with the channels, outputs and, for a ViT, input size that the tensors have."""
    first, last = first_and_last_layers().get(name.split(".")[0], ("", ""))
    architecture = Architecture(name, {"num_classes": 1000, "in_chans": 3})
    if architecture.is_torchvisions:
        heads = [
            key
            for key in weights
            if re.search(r"\b(fc|classifier|heads?)\b.*weight$", key) and "ux" not in key
        ]
        last = max(heads, key=lambda key: (weights[key].ndim > 1, natural_order(key)), default="")
    if first in weights and weights[first].ndim == 4 and weights[first].shape[1] == 1:
        architecture.options["in_chans"] = 1
    if last in weights and weights[last].ndim:
        architecture.options["num_classes"] = len(weights[last])
    if architecture.family == "vit":
        size = size or _square_input(weights)
    if size and architecture.family != "other":
        architecture.options["img_size"] = size
    return architecture


def _square_input(weights: Weights) -> tuple[int, int] | None:
    positions, patches = weights.get("pos_embed"), weights.get("patch_embed.proj.weight")
    if positions is None or patches is None or positions.ndim != 3 or patches.ndim != 4:
        return None
    side = math.isqrt(positions.shape[1])  # the class tokens are too few to reach the next square
    return side * patches.shape[2], side * patches.shape[3]


def spelt_for(architecture: Architecture, weights: Weights) -> Weights:
    """Under its names for them. DeiT III's authors call LayerScale gamma_1 and gamma_2."""
    if architecture.is_torchvisions:
        return _as_in_torchvision(weights, architecture.name)
    if architecture.family != "vit":
        return weights
    return {re.sub(r"\.gamma_(\d)$", r".ls\1.gamma", key): value for key, value in weights.items()}


def _as_in_torchvision(weights: Weights, name: str) -> Weights:
    """Without a wrapper's prefix, and with the names that torchvision gives its older files."""
    shared = os.path.commonprefix(list(weights))  # noqa: RUF071  # these are no paths
    renamed = {}
    for key, value in under(weights, shared[: shared.rfind(".") + 1]).items():
        if not key.startswith(torchvision_models.training_only(name)):
            key = re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])", r"\1\2", key)
            renamed[key.replace("mlp.linear_1", "mlp.0").replace("mlp.linear_2", "mlp.3")] = value
    return renamed


def fitting_in_torchvision(weights: Weights) -> list[str]:
    shaped = (shaped_like(name, weights, None) for name in torchvision_models.names())
    return [each.name for each in shaped if fits(each, spelt_for(each, weights))]


def hides_its_design(weights: Weights) -> bool:
    """A transformer's tensors show neither its number of heads nor how it encodes positions.

    Swin's tables of position biases show both.
    """
    has_attention = any(re.search(r"\b(qkv|q_proj|in_proj_weight)\b", name) for name in weights)
    return has_attention and not any("relative_position_bias_table" in n for n in weights)


def fitting_architectures(weights: Weights, size: tuple[int, ...] | None) -> list[str]:
    """Among those with published weights, which leaves out variants that nobody has trained."""
    published = {name.split(".")[0] for name in timm.list_models(pretrained=True)}
    shaped = [
        shaped_like(name, weights, size)
        for name, ends in first_and_last_layers().items()
        if name in published and all(end in weights for end in ends)
    ]
    # The same ViT goes by one name for each input size. The one for this size stands for them all.
    by_design: dict[str, str] = {}
    for architecture in shaped:
        if fits(architecture, spelt_for(architecture, weights)):
            design = re.sub(r"_\d{3}$", "", architecture.name)
            design = architecture.name if architecture.family == "other" else design
            usual = tuple(timm.get_pretrained_cfg(architecture.name).input_size[1:])
            if design not in by_design or usual == architecture.options.get("img_size"):
                by_design[design] = architecture.name
    return list(by_design.values())


def fits(architecture: Architecture, weights: Weights) -> bool:
    """Builds it without memory, and gives up as soon as it wants shapes that the file lacks."""
    shapes, strays = {value.shape for value in weights.values()}, []

    def check(module: nn.Module, name: str, parameter: Tensor | None) -> None:
        if parameter is not None and parameter.shape not in shapes:
            strays.append(name)
        if len(strays) > MAX_STRAY_PARAMETERS:
            raise RobustvitError("another architecture")

    with (
        suppress(RobustvitError),
        warnings.catch_warnings(action="ignore"),
        nn.modules.module.register_module_parameter_registration_hook(check),
        torch.device("meta"),
    ):
        return not any(misfits(architecture.build(), weights).values())
    return False
