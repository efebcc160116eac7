"""A common corruption, such as noise or fog. It has no budget."""

from __future__ import annotations

from typing import TYPE_CHECKING

from robustvit.threats.base import THREATS, ThreatModel

if TYPE_CHECKING:
    from torch import Tensor

# The benchmark's fifteen corruptions by family, each with the short name that papers give it.
FAMILIES = {
    "Noise": {"gaussian_noise": "Gauss.", "shot_noise": "Shot", "impulse_noise": "Impulse"},
    "Blur": {
        "defocus_blur": "Defocus",
        "glass_blur": "Glass",
        "motion_blur": "Motion",
        "zoom_blur": "Zoom",
    },
    "Weather": {"snow": "Snow", "frost": "Frost", "fog": "Fog", "brightness": "Bright"},
    "Digital": {
        "contrast": "Contrast",
        "elastic_transform": "Elastic",
        "pixelate": "Pixel",
        "jpeg_compression": "JPEG",
    },
}
CORRUPTIONS = tuple(name for family in FAMILIES.values() for name in family)
# Published beside them for validation, and no part of any mean.
EXTRA_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
SEVERITIES = (1, 2, 3, 4, 5)


@THREATS.register
class Corrupted(ThreatModel):
    name, title, order = "corruption", "corruption", 2

    def contains(self, x: Tensor, clean: Tensor, eps: float | None) -> Tensor:
        return x.new_ones(len(x)).bool()
