"""The settings that turn a picture into a model's input."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator

from robustvit.config.fields import AnyCase, Count, Number, OneOrMore
from robustvit.config.parsing import flat_fields, parse
from robustvit.errors import RobustvitError

# Up to this side, ImageNet's backbones would see mostly interpolation.
MAX_SMALL_IMAGE_SIDE = 64
CropMode = Literal["center", "squash", "border", "unscaled"]
Interpolation = Literal["bicubic", "bilinear", "nearest", "lanczos"]


@dataclass(frozen=True)
class Preprocessing:
    """docs/formats.md explains each field."""

    size: OneOrMore[Count] = (224, 224)
    channels: Count = 3
    crop_pct: Number = 0.875
    crop_mode: AnyCase[CropMode] = "center"
    interpolation: AnyCase[Interpolation] = "bicubic"
    # Applied inside the model, so that attacks work on [0,1] pixels.
    mean: OneOrMore[Number] = (0.0,)
    std: OneOrMore[Number] = (1.0,)

    @classmethod
    def of_crop(cls, kept: int, resized: int) -> Self:
        """The central `kept` pixels of an image that is first resized to `resized`."""
        share = kept / resized
        # timm rounds kept / share down, and that quotient may fall just short.
        return cls((kept, kept), crop_pct=share if kept / share >= resized else share - 1e-12)

    def updated(self, changes: Mapping[str, Any] | None, place: str = "preprocessing") -> Self:
        """A copy with `changes`, which a user typed at `place`."""
        return parse(type(self), vars(self) | dict(changes), place) if changes else self

    def __post_init__(self) -> None:
        if len(self.size) == 1:
            object.__setattr__(self, "size", self.size * 2)
        if len(self.size) != 2 or not all(1 <= side <= 8192 for side in self.size):
            raise ValueError("the input size is one or two numbers from 1 to 8192")
        if not 0.1 <= self.crop_pct <= 2:
            raise ValueError(f"crop_pct is a fraction such as 0.875, not {self.crop_pct:g}")
        if not {len(self.mean), len(self.std)} <= {1, self.channels}:
            raise ValueError(
                f"mean and std need one value, or one for each of {self.channels} channels"
            )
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

    @property
    def texts(self) -> tuple[str, str, str]:
        """The input's shape, the way to it from another size, and the normalisation."""
        mean, std = (" ".join(f"{v:.4g}" for v in values) for values in (self.mean, self.std))
        return (
            f"{self.channels}×{self.size[0]}×{self.size[1]} input",
            "a central crop without resizing"
            if self.crop_mode == "unscaled"
            else f"{self.interpolation} resize and {self.crop_mode} crop {self.crop_pct:g}",
            f"mean {mean} and std {std}",
        )

    def __str__(self) -> str:
        return ", ".join(self.texts)


PREPROCESSING_KEYS = frozenset(flat_fields(Preprocessing))


def _checked(changes: dict[str, Any]) -> dict[str, Any]:
    try:
        Preprocessing().updated(changes, "")
    except RobustvitError as error:  # pydantic adds the place
        raise ValueError(str(error).removeprefix(": ")) from error
    return changes


# Some of its fields, as a suite or checkpoints.yaml gives them.
PreprocessingChanges = Annotated[dict[str, Any], AfterValidator(_checked)]
