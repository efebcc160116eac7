"""What a training script wrote about its model beside the weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import timm
from torch import Tensor

INTERPOLATIONS = ("bicubic", "bilinear", "nearest", "lanczos")
# The DeiT, Swin and Jigsaw-ViT scripts all evaluate on 224 of 256 pixels.
AUTHORS_CROP = 0.875


@dataclass(frozen=True)
class SavedSettings:
    arch: str | None
    preprocessing: dict[str, Any]
    # timm's --model-kwargs, which can change a network and leave its tensors alike.
    model_options: dict[str, Any]
    is_deit: bool


def saved_settings(content: Mapping[str, Any], has_jigsaw_head: bool) -> SavedSettings:
    args, lightning = _entries(content.get("args")), _entries(content.get("hyper_parameters"))
    swin_data = _entries(_entries(content.get("config")).get("DATA"))
    is_deit = has_jigsaw_head or "repeated_aug" in args

    keys = ("model", "arch", "model_name", "backbone")
    names = (*((lightning | args).get(key) for key in keys), content.get("arch"))
    arch = next((n for n in names if isinstance(n, str) and timm.is_model(n)), None)

    size = args.get("input_size") or args.get("img_size") or swin_data.get("IMG_SIZE")
    interpolation = args.get("interpolation") or swin_data.get("INTERPOLATION")
    found = {
        "mean": (lightning | args).get("mean"),
        "std": (lightning | args).get("std"),
        "size": size[-2:] if isinstance(size, list | tuple) else size,
        "interpolation": interpolation if interpolation in INTERPOLATIONS else None,
        "crop_pct": args.get("crop_pct")
        or args.get("eval_crop_ratio")
        or (AUTHORS_CROP if is_deit or swin_data else None),
    }
    preprocessing = {
        key: value.flatten().tolist() if isinstance(value, Tensor) else value
        for key, value in found.items()
        if value is not None
    }
    options = _entries(args.get("model_kwargs")) | (
        {"global_pool": args["gp"]} if args.get("gp") else {}
    )
    options = {key: value for key, value in options.items() if "drop" not in str(key)}
    return SavedSettings(arch, preprocessing, options, is_deit)


def _entries(settings: Any) -> dict[Any, Any]:
    """A dictionary's items, or the attributes of what was a Namespace."""
    return getattr(settings, "__dict__", {}) | dict(settings) if isinstance(settings, dict) else {}
