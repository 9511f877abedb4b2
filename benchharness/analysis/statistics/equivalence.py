"""The margin below which a difference does not matter, and the test for lying within it."""

import math

import numpy as np

from benchharness.analysis.statistics import inference
from benchharness.analysis.statistics.pairing import ROUNDING, Pair

_SHARE_OF_DEVIATION = 0.1
_SHARE_OF_VALUE = 1e-4


def margin_of(pair: Pair) -> float:
    """`target.margin`, or else a tenth of the pooled standard deviation over seeds."""
    if (given := pair.workload.plan.target.margin) is not None:
        return float(given)
    finite = pair.values[np.isfinite(pair.values)]
    size = float(np.abs(finite).mean()) if len(finite) else 0.0
    _, repeats, seeds = pair.values.shape
    # With one seed in each repeat, the repeats are the seeds.
    deviation = inference.pooled_deviation(pair.values.reshape(-1, seeds if seeds > 1 else repeats))
    if deviation > ROUNDING * size:
        return _SHARE_OF_DEVIATION * deviation
    return _SHARE_OF_VALUE * size  # The seed changes nothing, and rounding must still not win.


def is_equivalent(pair: Pair, margin: float) -> bool:
    """By two one-sided t-tests, with more caution where ties may hide a difference."""
    mean, count = float(pair.differences.mean()), len(pair.differences)
    deviation = float(pair.differences.std(ddof=1))
    if pair.missed.all() or inference.tost(mean, deviation, count, margin) >= inference.ALPHA:
        return False
    if pair.has_same_losses():
        return True
    if pair.missed.any():  # Counting a miss as the budget understates the difference.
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
