"""Small operations on a batch of images."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def per_image(values: Tensor) -> Tensor:
    """One value for each image, shaped to broadcast over its pixels."""
    return values[:, None, None, None]
