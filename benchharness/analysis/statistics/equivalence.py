"""The test that a pair's difference lies within its margin."""

import math

from benchharness.analysis.statistics import inference
from benchharness.analysis.statistics.pairing import Pair


def is_equivalent(pair: Pair) -> bool:
    """By two one-sided t-tests, with more caution where ties may hide a difference."""
    mean, count, margin = float(pair.differences.mean()), len(pair.differences), pair.margin
    deviation = float(pair.differences.std(ddof=1))
    if pair.missed.all() or inference.tost(mean, deviation, count, margin) >= inference.ALPHA:
        return False
    if pair.has_same_losses():
        return True
    if pair.missed.any():  # A miss or a divergence may hide a difference of any size.
        return False
    return inference.tost(*cautious_estimates(pair), count, margin) < inference.ALPHA


def cautious_estimates(pair: Pair) -> tuple[float, float]:
    """The size of the mean difference, and the differences' standard deviation.

    An error rate or a step count can tie on every seed by chance, which would read as certainty.
    So where the measure is coarser than the differences' spread, the deviation is at least that of
    a coin toss between neighbouring values, and the mean gets a continuity correction.
    """
    size, deviation = abs(float(pair.differences.mean())), float(pair.differences.std(ddof=1))
    seeds, resolution = pair.values[0].size, pair.resolution()
    coin_toss = resolution / 2 / math.sqrt(seeds / len(pair.differences))
    if deviation > 2 * coin_toss:
        return size, deviation
    return size + resolution / 2 / seeds, max(deviation, coin_toss)
