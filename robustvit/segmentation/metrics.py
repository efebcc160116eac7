"""Pixel accuracy and mean intersection over union, from counts pooled over the images."""

import numpy as np

from robustvit.segmentation.annotated import IGNORED


def pixel_counts(predicted: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """For each class, its pixels that are right, predicted and labelled."""
    counted = truth != IGNORED
    predicted, truth = predicted[counted], truth[counted]
    parts = (truth[predicted == truth], predicted, truth)
    return np.stack([np.bincount(part, minlength=classes) for part in parts])


def class_iou(counts: np.ndarray) -> np.ndarray:
    """In percent, and NaN for a class that is neither labelled nor predicted."""
    right, predicted, labelled = counts
    union = predicted + labelled - right
    return np.where(union > 0, 100 * right / union.clip(min=1), np.nan)


def pixel_accuracy(counts: np.ndarray) -> float:
    return 100 * float(counts[0].sum() / max(counts[2].sum(), 1))


def mean_iou(counts: np.ndarray) -> float:
    return float(np.nanmean(class_iou(counts))) if counts.any() else 0.0
