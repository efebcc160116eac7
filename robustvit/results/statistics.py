"""Intervals for accuracies."""

from scipy.stats import binomtest


def interval(correct: int, n: int) -> tuple[float, float]:
    """Wilson's 95% interval, in percent."""
    low, high = binomtest(correct, n).proportion_ci(0.95, method="wilson")
    return 100 * float(low), 100 * float(high)


def accuracy_text(percent: float, n: int) -> str:
    """Such as `80.0 (71.1–86.7)`."""
    return "{:.1f} ({:.1f}–{:.1f})".format(percent, *interval(round(percent * n / 100), n))
