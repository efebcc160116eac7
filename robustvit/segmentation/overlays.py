"""Each class as a colour over the photograph, with its name where it is thickest."""

import colorsys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import distance_transform_edt

from robustvit.report.sheet import Panel, draw_sheet
from robustvit.segmentation.annotated import IGNORED, AnnotatedImages
from robustvit.segmentation.metrics import pixel_accuracy, pixel_counts

LONGEST_SIDE, OPACITY, LEAST_SHARE_FOR_A_NAME = 512, 0.6, 0.01
# Steps of the golden ratio keep the hues of the first, commonest classes far apart.
COLOURS = np.array(
    [
        colorsys.hsv_to_rgb(0.618034 * n % 1, 0.9 - 0.3 * (n % 2), 1 - 0.15 * (n % 3))
        for n in range(IGNORED)
    ]
    + [(0, 0, 0)]
)


def draw_overlays(
    path: Path,
    images: AnnotatedImages,
    targets: Sequence[str],
    predictions: Mapping[int, Sequence[np.ndarray]],
) -> None:
    rows = []
    for at, each in predictions.items():
        picture, truth = images.example(at)
        picture = picture.convert("RGB")
        picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        pixels = np.asarray(picture).transpose(2, 0, 1) / 255
        row = [Panel(pixels, images.names[at]), _overlay(pixels, truth, images.classes, "")]
        for predicted in each:
            right = pixel_accuracy(pixel_counts(predicted, truth, len(images.classes)))
            row.append(_overlay(pixels, predicted, images.classes, f"{right:.1f}% of pixels right"))
        rows.append(row)
    draw_sheet(path, ["Image", "Annotation", *targets], rows, scale=1.7)


def _overlay(pixels: np.ndarray, found: np.ndarray, classes: Sequence[str], caption: str) -> Panel:
    height, width = pixels.shape[1:]
    found = np.asarray(Image.fromarray(found).resize((width, height), Image.Resampling.NEAREST))
    words = []
    for number, count in zip(*np.unique(found, return_counts=True), strict=True):
        if number != IGNORED and count >= LEAST_SHARE_FOR_A_NAME * found.size:
            depth = distance_transform_edt(np.pad(found == number, 1))[1:-1, 1:-1]
            row, column = np.unravel_index(depth.argmax(), depth.shape)
            words.append(
                (float(np.clip(column, 0.08 * width, 0.92 * width)), float(row), classes[number])
            )
    colours = COLOURS[found].transpose(2, 0, 1)
    return Panel(OPACITY * colours + (1 - OPACITY) * pixels, caption, words=words)
