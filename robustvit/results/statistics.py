"""Intervals for accuracies."""

from scipy.stats import binomtest


def interval(correct: int, n: int) -> tuple[float, float]:
    """Wilson's 95% interval, in percent."""
    low, high = binomtest(correct, n).proportion_ci(0.95, method="wilson")
    return 100 * low, 100 * high
