"""torchvision's classifiers, under names such as `torchvision:mobilenet_v2`."""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torchvision import models

from robustvit.config.preprocessing import Preprocessing
from robustvit.errors import RobustvitError, first_line, suggestion

PREFIX = "torchvision:"
# Their published weights rescale their input, and have heads that only training uses.
WITH_AUXILIARY_HEADS = {"googlenet": ("aux1.", "aux2."), "inception_v3": ("AuxLogits.",)}


def names() -> list[str]:
    return [PREFIX + name for name in models.list_models(module=models)]


def published_weights(name: str) -> Any:
    """Those named after the dot, or else torchvision's default."""
    model, _, wanted = name.lower().partition(".")
    if model not in names():
        raise RobustvitError(f"torchvision has no classifier {name}; {suggestion(model, names())}")
    known = models.get_model_weights(model.removeprefix(PREFIX)).__members__
    if (wanted := wanted.upper() or "DEFAULT") not in known:
        raise RobustvitError(f"{model} has no weights {wanted}; {suggestion(wanted, known)}")
    return known[wanted]


def preprocessing(name: str) -> Preprocessing:
    transform = published_weights(name).transforms()
    (kept,), (resized,) = transform.crop_size, transform.resize_size
    return Preprocessing.of_crop(kept, resized).updated(
        {
            "interpolation": transform.interpolation.value,
            "mean": transform.mean,
            "std": transform.std,
        }
    )


def build(name: str, pretrained: bool = False, num_classes: int = 1000) -> nn.Module:
    weights, model = published_weights(name), _model_of(name)
    if pretrained:
        try:
            return models.get_model(model, weights=weights, progress=False)
        except (OSError, RuntimeError) as error:
            raise RobustvitError(
                f"cannot download {name} ({first_line(error)}); fetch {weights.url} "
                f"and give that file with --arch {name}"
            ) from error
    options: dict[str, Any] = {"num_classes": num_classes}
    if model in WITH_AUXILIARY_HEADS:
        options |= {"aux_logits": False, "transform_input": True, "init_weights": False}
    if model.startswith("vit"):
        options["image_size"] = preprocessing(name).size[0]
    with _RangesOnTheCpu():
        return models.get_model(model, **options)


class _RangesOnTheCpu(TorchFunctionMode):
    """RegNet computes its widths with tensors, which would have no values on the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        place = {"device": "cpu"} if func in (torch.arange, torch.tensor) else {}
        return func(*args, **(kwargs or {}) | place)


def training_only(name: str) -> tuple[str, ...]:
    """The prefixes of the tensors that `build` has no place for."""
    return WITH_AUXILIARY_HEADS.get(_model_of(name), ())


def _model_of(name: str) -> str:
    return name.lower().removeprefix(PREFIX).partition(".")[0]
