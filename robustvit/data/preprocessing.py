"""How a picture becomes a model's input."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
from timm.data.transforms_factory import transforms_imagenet_eval
from torch import Tensor
from torchvision.transforms import Compose
from torchvision.transforms.functional import pil_to_tensor

from robustvit.data.decoding import decode
from robustvit.data.image_set import Raw
from robustvit.errors import RobustvitError

# Up to this side, ImageNet's backbones would see mostly interpolation.
LARGEST_SMALL_IMAGE = 64


def as_floats(pixels: Tensor) -> Tensor:
    """In [0,1], from floats or from bytes."""
    # By a plain number a GPU multiplies with the reciprocal, which differs in the last bit.
    levels = torch.full((), 255.0, device=pixels.device)
    return pixels if pixels.is_floating_point() else pixels / levels


@dataclass(frozen=True)
class Preprocessing:
    size: tuple[int, ...] = (224, 224)
    channels: int = 3
    crop_pct: float = 0.875
    crop_mode: Literal["center", "squash", "border"] = "center"
    interpolation: Literal["bicubic", "bilinear", "nearest", "lanczos"] = "bicubic"
    # Applied inside the model, so that attacks work on [0,1] pixels.
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __post_init__(self) -> None:
        if len(self.size) == 1:
            object.__setattr__(self, "size", self.size * 2)
        if len(self.size) != 2 or not all(1 <= side <= 8192 for side in self.size):
            raise ValueError("the input size is one or two numbers from 1 to 8192")
        if not 0.1 <= self.crop_pct <= 2:
            raise ValueError(f"crop_pct is a fraction such as 0.875, not {self.crop_pct:g}")
        if not {len(self.mean), len(self.std)} <= {1, self.channels}:
            raise ValueError(f"mean and std need 1 or {self.channels} values")
        if not all(0 < s <= 2 for s in self.std) or not all(0 <= m <= 1 for m in self.mean):
            raise ValueError("mean and std are on the [0,1] pixel scale, and std is above 0")

    @property
    def values(self) -> int:
        """The number of values in one input."""
        return self.channels * self.size[0] * self.size[1]

    @property
    def geometry(self) -> "Preprocessing":
        """All but the normalisation: models that share it see the very same pixels."""
        return replace(self, mean=(0.0,), std=(1.0,))

    @cached_property
    def _resize_and_crop(self) -> Any:
        steps = transforms_imagenet_eval(
            img_size=self.size,
            crop_pct=self.crop_pct,
            crop_mode=self.crop_mode,
            interpolation=self.interpolation,
            normalize=False,
        )
        return Compose(steps.transforms[:-1])  # the last step makes a tensor

    def pixels(self, raw: Raw, name: str) -> Tensor:
        """C×H×W floats in [0,1]. An image of the right size is left as it is."""
        return as_floats(self.fitted(raw, name))

    def fitted(self, raw: Raw, name: str) -> Tensor:
        """Like `pixels`, but a picture stays in bytes, which are a quarter of the size."""
        if isinstance(raw, Tensor):
            if raw.shape[0] != self.channels:
                problem = f"has {raw.shape[0]} channels, but the model takes {self.channels}"
                raise RobustvitError(f"image {name} {problem}")
            return raw if raw.shape[1:] == self.size else self._resize_and_crop(raw).clamp(0, 1)
        picture = decode(raw, name).convert("L" if self.channels == 1 else "RGB")
        if picture.size[::-1] != self.size:
            picture = self._resize_and_crop(picture)
        return pil_to_tensor(picture)

    @property
    def texts(self) -> tuple[str, str, str]:
        """The input's shape, the way to it from another size, and the normalisation."""
        mean, std = (" ".join(f"{v:.4g}" for v in values) for values in (self.mean, self.std))
        return (
            f"{self.channels}×{self.size[0]}×{self.size[1]} input",
            f"{self.interpolation} resize and {self.crop_mode} crop {self.crop_pct:g}",
            f"mean {mean} and std {std}",
        )

    def __str__(self) -> str:
        return ", ".join(self.texts)
