"""Intervals and tests. Accuracies and their differences are in percent."""

import numpy as np
from scipy import special  # scipy.stats takes most of a second to import

LEVEL = 0.05
Z = float(special.ndtri(1 - LEVEL / 2))
MIN_IMAGES_FOR_JACKKNIFE = 10
Estimate = tuple[float, float, float]  # a value, and its 95% interval


def interval(correct: int, n: int) -> tuple[float, float]:
    """Wilson's 95% interval."""
    middle, reach = correct + Z**2 / 2, Z * (correct * (n - correct) / n + Z**2 / 4) ** 0.5
    low, high = (100 * (middle + side * reach) / (n + Z**2) for side in (-1, 1))
    return (low if correct else 0.0), (high if correct < n else 100.0)


def accuracy_text(percent: float, n: int) -> str:
    """Such as `80.0 (71.1–86.7)`."""
    return estimate_text((percent, *interval(round(percent * n / 100), n)))


def jackknife(value: float, without_each: np.ndarray, minimum: float) -> Estimate:
    """A percentage's interval from its values with each image left out. NaN for too few images."""
    n = len(without_each)
    if n < MIN_IMAGES_FOR_JACKKNIFE:
        return float(value), np.nan, np.nan
    reach = float(special.stdtrit(n - 1, 1 - LEVEL / 2) * np.sqrt((n - 1) * without_each.var()))
    return float(value), max(float(value) - reach, minimum), min(float(value) + reach, 100)


def about_intervals(n: int) -> str:
    return ", with 95% intervals over the images" if n >= MIN_IMAGES_FOR_JACKKNIFE else ""


def mean_percent(shares: np.ndarray) -> Estimate:
    """For a mean, the jackknife's interval is Student's."""
    without_each = (shares.sum() - shares) / max(len(shares) - 1, 1)
    return jackknife(100 * shares.mean(), 100 * without_each, 0)


def mean_with_interval(values: np.ndarray) -> Estimate:
    """Student's, for values that are never negative. NaN for too few of them."""
    mean, n = float(values.mean()), len(values)
    if n < MIN_IMAGES_FOR_JACKKNIFE:
        return mean, np.nan, np.nan
    reach = float(special.stdtrit(n - 1, 1 - LEVEL / 2) * values.std(ddof=1) / n**0.5)
    return mean, max(mean - reach, 0), mean + reach


def estimate_text(estimate: Estimate, signed: bool = False) -> str:
    value, span = ("{:+.1f}", " ({:+.1f} to {:+.1f})") if signed else ("{:.1f}", " ({:.1f}–{:.1f})")
    return (value if np.isnan(estimate[1]) else value + span).format(*estimate)


def paired_difference(wins: float, losses: float, n: int) -> Estimate:
    """Bonett and Price's interval: Wald's, with one more win and one more loss."""
    won, lost = (wins + 1) / (n + 2), (losses + 1) / (n + 2)
    reach = Z * np.sqrt((won + lost - (won - lost) ** 2) / (n + 2))
    value = (wins - losses) / n
    low, high = min(won - lost - reach, value), max(won - lost + reach, value)
    return 100 * value, 100 * max(float(low), -1), 100 * min(float(high), 1)


def sign_test(wins: int, losses: int) -> float:
    """The exact two-sided p. On paired verdicts it is McNemar's test."""
    return min(2 * float(special.bdtr(min(wins, losses), wins + losses, 0.5)), 1.0)


def holm(p_values: list[float]) -> list[float]:
    """Adjusted so that, over all of them, a false alarm has a chance of at most the level."""
    order, count = np.argsort(p_values, kind="stable"), len(p_values)
    adjusted = np.empty(count)
    adjusted[order] = np.maximum.accumulate(np.array(p_values)[order] * (count - np.arange(count)))
    return adjusted.clip(max=1).tolist()


def median(values: np.ndarray) -> Estimate:
    """With the interval from order statistics, which assumes no distribution."""
    ordered, n = np.sort(values), len(values)
    outside = int((special.bdtr(np.arange(n), n, 0.5) < LEVEL / 2).sum()) - 1
    middle = float(ordered[(n - 1) // 2] + ordered[n // 2]) / 2
    if outside < 0:
        return middle, -np.inf, np.inf
    return middle, float(ordered[outside]), float(ordered[-1 - outside])


def seed_difference(
    ours: list[float], theirs: list[float], resolution: float
) -> tuple[Estimate, float]:
    """Welch's interval and p, with each training run as one observation."""
    if min(len(ours), len(theirs)) < 2:  # one run says nothing of the spread
        return (float(np.mean(ours) - np.mean(theirs)), -np.inf, np.inf), 1.0
    from scipy.stats import ttest_ind  # slow to import

    test = ttest_ind(
        _spread(ours, resolution / 2), _spread(theirs, resolution / 2), equal_var=False
    )
    low, high = test.confidence_interval(1 - LEVEL)
    return (float(np.mean(ours) - np.mean(theirs)), float(low), float(high)), float(test.pvalue)


def _spread(values: list[float], min_deviation: float) -> np.ndarray:
    """Values with the same mean. Seeds that happen to tie must not look infinitely precise."""
    ramp = np.linspace(-1, 1, len(values))
    return np.mean(values) + ramp * max(float(np.std(values, ddof=1)), min_deviation) / ramp.std(
        ddof=1
    )
