"""Paired tests, intervals and corrections, on plain arrays."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import optimize, special, stats

ALPHA = 0.05
POWER = 0.8
MIN_REPEATS = 3
"""With this many repeats, a test compares their means, and so allows for luck in tuning."""


def independent_values(by_repeat: Sequence[Sequence[float]]) -> np.ndarray:
    """Each repeat's mean, or with too few repeats each seed's value. Skips non-finite values."""
    groups = [[value for value in group if math.isfinite(value)] for group in by_repeat]
    if len(groups) >= MIN_REPEATS:
        return np.array([np.mean(group) for group in groups if group])
    return np.array([value for group in groups for value in group])


def mean_interval(values: np.ndarray, alpha: float = ALPHA) -> tuple[float, float, float]:
    """The mean, and the ends of its t-interval."""
    if len(values) < 2:
        return float(values[0]) if len(values) else math.nan, math.nan, math.nan
    mean = float(values.mean())
    margin = float(stats.t.isf(alpha / 2, len(values) - 1)) * _standard_error(values)
    return mean, mean - margin, mean + margin


def t_test(differences: np.ndarray) -> float:
    """The two-sided p-value for a mean of 0."""
    if len(differences) < 2:
        return math.nan
    if not are_equal(differences):
        error = _standard_error(differences)
        return float(2 * stats.t.sf(abs(differences.mean()) / error, len(differences) - 1))
    return p_of_equal_differences(len(differences)) if differences[0] else 1.0


def p_of_equal_differences(count: int) -> float:
    # Error rates and steps are coarse, so differences can be equal by chance. Two draws from one
    # distribution are a given distance apart, in a given order, at most one time in four.
    return 2 * 0.25**count


def tost(mean: float, deviation: float, count: int, margin: float) -> float:
    """The larger p-value of two one-sided t-tests, that the true mean is within the margin of 0."""
    if not deviation:
        return 0.0 if abs(mean) <= margin else 1.0
    return float(special.stdtr(count - 1, (abs(mean) - margin) * math.sqrt(count) / deviation))


def pooled_deviation(groups: np.ndarray) -> float:
    """The standard deviation within rows. Skips non-finite values, and is 0 if none are left."""
    rows = [kept for row in groups if len(kept := row[np.isfinite(row)]) > 1]
    squares = sum(((row - row.mean()) ** 2).sum() for row in rows)
    return math.sqrt(squares / sum(len(row) - 1 for row in rows)) if rows else 0.0


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted p-values. A NaN stays NaN, and still counts as a test of the family."""
    values = np.asarray(p_values, float)
    order = np.argsort(values)
    values[order] = np.maximum.accumulate(values[order] * np.arange(len(values), 0, -1))
    return np.minimum(values, 1).tolist()


def detectable_difference(differences: np.ndarray, alpha: float) -> float:
    """The smallest true difference that a t-test at `alpha` finds in 80% of such samples."""
    if len(differences) < 2 or are_equal(differences):
        return math.nan
    freedom = len(differences) - 1
    critical = stats.t.isf(alpha / 2, freedom)
    shift = optimize.brentq(
        lambda shift: stats.nct.sf(critical, freedom, shift) - POWER, 0, 2 * critical + 2
    )
    return float(shift * _standard_error(differences))


def expected_best(values: Sequence[float]) -> np.ndarray:
    """The mean lowest of 1, 2, ... values drawn without replacement. Infinity is a failure.

    Draws in which every value failed are left out of the mean.
    """
    ordered, count = np.sort(values), len(values)
    finite = ordered[np.isfinite(ordered)]
    if not len(finite):
        return np.full(count, np.nan)
    worse = count - 1 - np.arange(len(finite))
    weights, means = np.ones(len(finite)), []
    for size in range(1, count + 1):  # A value is the lowest in C(worse, size - 1) of the draws.
        weights /= weights.sum()
        means.append(weights @ finite)
        weights *= np.maximum(worse - size + 1, 0)
    return np.array(means)


def are_equal(differences: np.ndarray) -> bool:
    """Whether all are equal, up to the rounding error of float32 metrics."""
    return bool(np.ptp(differences) <= 1e-4 * abs(differences.mean()))


def _standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values)) if np.ptp(values) else 0.0
