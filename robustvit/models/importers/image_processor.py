"""Read a transformers image processor's settings off what it does to test pictures.

Each family of processors has its own attributes, and its own exceptions to them.
"""

from typing import Any

import numpy as np
from PIL import Image

from robustvit.config.preprocessing import Preprocessing
from robustvit.errors import RobustvitError

HEIGHT, WIDTH = 1024, 1536
INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def measured_preprocessing(processor: Any, place: str) -> Preprocessing:
    """`place` names the model in messages."""

    def processed(pixels: Any) -> np.ndarray:
        picture = Image.fromarray(
            np.broadcast_to(pixels, (HEIGHT, WIDTH, 3)).round().astype(np.uint8)
        )
        return np.asarray(processor(picture, return_tensors="np")["pixel_values"][0], np.float64)

    black, white = (
        processed(np.zeros(3) + level).mean((1, 2), keepdims=True) for level in (0, 255)
    )
    std = 1 / (white - black)
    # Red rises from left to right, and green from top to bottom. Each also has a little of the
    # other, so that rounding to whole levels evens out.
    across, down = np.meshgrid(np.linspace(0, 255, WIDTH), np.linspace(0, 255, HEIGHT))
    red, green = 0.9 * across + 0.1 * down, 0.9 * down + 0.1 * across
    ramps = (processed(np.stack([red, green, 0 * down], 2)) - black) * std / 0.9
    height, width = ramps.shape[1:]
    kept_width, kept_height = _span(ramps[0].mean(0)), _span(ramps[1].mean(1))
    is_squashed = abs(kept_width - kept_height) < 0.02
    is_cropped = abs(kept_width * WIDTH / width - kept_height * HEIGHT / height) < 0.05
    if height != width or not (is_squashed or is_cropped):
        raise RobustvitError(
            f"the image processor of {place} does more than resize, crop and normalise; "
            "wrap the model in a module that takes [0,1] RGB images"
        )
    return Preprocessing.of_crop(height, round(height / kept_height)).updated(
        {
            "crop_mode": "squash" if is_squashed else "center",
            "interpolation": INTERPOLATIONS.get(getattr(processor, "resample", 3), "bicubic"),
            "mean": (-black * std).flatten().round(5) + 0.0,
            "std": std.flatten().round(5),
        },
        f"the image processor of {place}",
    )


def _span(ramp: np.ndarray) -> float:
    """The share of a ramp from 0 to 1 that these evenly spaced samples cover."""
    inner = ramp[len(ramp) // 16 : len(ramp) - len(ramp) // 16]  # filters bend at the edges
    return float(np.polyfit(np.arange(len(inner)), inner, 1)[0] * len(ramp))
