"""Each class as a colour over the photograph, with its name where it is thickest."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor
from scipy.ndimage import distance_transform_edt

from robustvit.reporting.sheet import Panel, draw_sheet
from robustvit.segmentation.annotated import IGNORED, AnnotatedImages
from robustvit.segmentation.metrics import pixel_accuracy, pixel_counts

LONGEST_SIDE, OPACITY, MIN_SHARE_FOR_A_NAME = 512, 0.6, 0.01
# Well apart, for the largest classes of a row. The rest are grey.
COLOURS = (
    *("#e6194b", "#4363d8", "#3cb44b", "#ffe119", "#911eb4", "#f58231", "#42d4f4", "#f032e6"),
    *("#bfef45", "#fabed4", "#9a6324", "#469990", "#000075", "#800000", "#aaffc3", "#808000"),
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
        overlay = partial(_overlay, pixels, _palette(truth, *each), images.classes)
        row = [Panel(pixels, images.names[at]), overlay(truth, "")]
        for predicted in each:
            right = pixel_accuracy(pixel_counts(predicted, truth, len(images.classes)))
            row.append(overlay(predicted, f"{right:.1f}% of pixels right"))
        rows.append(row)
    legend = "Colours hold within a row. Black pixels are unlabelled, and are not scored."
    draw_sheet(path, ["Image", "Annotation", *targets], rows, legend, scale=1.7)


def _palette(*maps: np.ndarray) -> np.ndarray:
    areas = sum(np.bincount(each.ravel(), minlength=IGNORED + 1) for each in maps)
    largest = np.argsort(-np.asarray(areas)[:IGNORED], kind="stable")[: len(COLOURS)]
    palette = np.full((IGNORED + 1, 3), 0.6)
    palette[largest], palette[IGNORED] = np.array(list(map(ImageColor.getrgb, COLOURS))) / 255, 0
    return palette


def _overlay(
    pixels: np.ndarray, palette: np.ndarray, classes: Sequence[str], found: np.ndarray, caption: str
) -> Panel:
    height, width = pixels.shape[1:]
    found = np.asarray(Image.fromarray(found).resize((width, height), Image.Resampling.NEAREST))
    words, is_free = [], np.ones(found.shape, dtype=bool)
    for number, count in zip(*np.unique(found, return_counts=True), strict=True):
        if number != IGNORED and count >= MIN_SHARE_FOR_A_NAME * found.size:
            depth = distance_transform_edt(np.pad(found == number, 1))[1:-1, 1:-1] * is_free
            row, column = map(int, np.unravel_index(depth.argmax(), depth.shape))
            if not depth.any():
                continue
            down, across = max(height, width) // 20, max(height, width) // 6  # a name's room
            top, left = max(row - down, 0), max(column - across, 0)
            is_free[top : row + down, left : column + across] = False
            centre = float(np.clip(column, 0.08 * width, 0.92 * width))
            words.append((centre, float(row), classes[number]))
    colours = palette[found].transpose(2, 0, 1)
    return Panel(OPACITY * colours + (1 - OPACITY) * pixels, caption, words=words)
