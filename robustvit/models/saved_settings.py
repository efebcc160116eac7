"""What a training script wrote about its model beside the weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from robustvit.data.preprocessing import Preprocessing

INTERPOLATIONS = get_args(Preprocessing.__annotations__["interpolation"])
# The DeiT, Swin and Jigsaw-ViT scripts all evaluate on 224 of 256 pixels.
AUTHORS_CROP = 0.875
MOST_NESTING = 4


@dataclass(frozen=True)
class SavedSettings:
    arch: str | None
    preprocessing: dict[str, Any]
    # It states a normalisation, but several, or in a form that cannot be read without its code.
    is_unclear: bool
    # timm's options that can change a network and leave its tensors alike.
    model_options: dict[str, Any]
    is_deit: bool


def saved_settings(content: Mapping[str, Any], has_jigsaw_head: bool) -> SavedSettings:
    args, swin = (
        _entries(content.get("args")),
        _entries(_entries(content.get("config")).get("DATA")),
    )
    sections = [args, *_sections(content.get("hyper_parameters"), MOST_NESTING)]
    is_deit = has_jigsaw_head or "repeated_aug" in args

    keys = ("model", "arch", "model_name", "backbone")
    names = (*(_plain(s.get(key)) for s in sections for key in keys), content.get("arch"))
    arch = next((n for n in names if isinstance(n, str) and timm.is_model(n)), None)

    sizes = [args.get(key) for key in ("input_size", "val_crop_size")] + [swin.get("IMG_SIZE")]
    sizes += [_plain(s.get(key)) for s in sections for key in ("img_size", "image_size")]
    size = next(filter(None, sizes), None)
    interpolation = args.get("interpolation") or swin.get("INTERPOLATION")
    found = {
        "size": size[-2:] if isinstance(size, list | tuple) else size,
        "interpolation": interpolation if interpolation in INTERPOLATIONS else None,
        "crop_pct": _crop(args) or (AUTHORS_CROP if is_deit or swin else None),
    }

    # A lone `std` is as likely to be a noise level, except among timm's own options.
    stated = [
        {key: _plain(s[key]) for key in ("mean", "std") if _plain(s.get(key)) is not None}
        for s in sections
    ]
    stated = [n for n in stated if len(n) == 2 or (n and n is stated[0] and "aa" in args)]
    is_unclear = any(n != stated[0] or not all(map(_is_numbers, n.values())) for n in stated)
    if stated and not is_unclear:
        found |= stated[0]
    elif is_deit:  # that script normalises so, whatever the model
        found |= {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}

    options = _entries(args.get("model_kwargs")) | {
        k: args[k] for k in ("gp", "bn_eps") if args.get(k)
    }
    options = {key: value for key, value in options.items() if "drop" not in str(key)}
    preprocessing = {key: value for key, value in found.items() if value is not None}
    return SavedSettings(arch, preprocessing, is_unclear, options, is_deit)


def _crop(args: dict[Any, Any]) -> Any:
    kept, resized = args.get("val_crop_size"), args.get("val_resize_size")  # torchvision's script
    if isinstance(kept, int) and isinstance(resized, int) and resized:
        return kept / resized
    return args.get("crop_pct") or args.get("eval_crop_ratio")


def _is_numbers(value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    return all(isinstance(each, int | float) for each in values)


def _entries(settings: Any) -> dict[Any, Any]:
    """A dictionary's items, or those of what was a Namespace or an OmegaConf."""
    if not isinstance(settings, dict):
        return {}
    attributes = getattr(settings, "__dict__", {})
    if "_parent" in attributes:
        return attributes["_content"] if isinstance(attributes.get("_content"), dict) else {}
    return attributes | dict(settings)


def _sections(settings: Any, depth: int) -> Iterator[dict[Any, Any]]:
    if depth and (entries := _entries(settings)):
        yield entries
        for value in entries.values():
            yield from _sections(value, depth - 1)


def _plain(value: Any) -> Any:
    """OmegaConf keeps a value under `_val`, and a list under `_content`."""
    value = getattr(value, "_val", getattr(value, "_content", value))
    if isinstance(value, Tensor):
        return value.flatten().tolist()
    if isinstance(value, list | tuple):
        return [getattr(item, "_val", item) for item in value]
    return value
