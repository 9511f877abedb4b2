"""Tests whether a speed-up grows or shrinks with scale."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import special

from benchharness.analysis.statistics.scaling.noise import Means
from benchharness.analysis.statistics.scaling.speedup import Speedup


@dataclasses.dataclass(frozen=True)
class Trend:
    """The factor by which the speed-up changes from the smallest scale to the largest."""

    factor: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan
    p_value: float = math.nan
    budgets: tuple[int, ...] = ()
    """Those that the test used."""


def trend_of(positions: Sequence[float], speedups: Mapping[int, Sequence[Speedup]]) -> Trend:
    """A t-test of the slope of the log speed-up, averaged over budgets.

    It leaves out a budget that is extrapolated at any scale. The part of the slope that the error
    of interpolating could explain does not count as evidence.

    Args:
        positions: Each scale's place on the axis.
        speedups: For each budget, the speed-up at each scale.
    """
    usable = {
        budget: row
        for budget, row in speedups.items()
        if all(speedup.gradient and not speedup.extrapolated for speedup in row)
    }
    if len(positions) < 2 or not usable:
        return Trend()
    centred = np.array(positions) - np.mean(positions)
    contrast = centred * np.ptp(centred) / (centred @ centred) / len(usable)
    terms = [term for row in usable.values() for term in zip(contrast, row, strict=True)]
    change = sum(weight * math.log(speedup.value) for weight, speedup in terms)
    bias = sum(abs(weight) * speedup.interpolation_error for weight, speedup in terms)
    # A scale's budgets share the baseline's samples, which must each count once.
    samples = {id(sample): sample for _, speedup in terms for sample in speedup.samples}
    gradient = dict.fromkeys(samples, 0.0)
    for weight, speedup in terms:
        for sample, derivative in zip(speedup.samples, speedup.gradient, strict=True):
            gradient[id(sample)] += weight * derivative
    means, weights = Means.of(list(samples.values())), np.array(list(gradient.values()))
    error, freedom = means.error(weights)
    evidence = max(abs(change) - bias, 0) / np.maximum(error, 1e-5)  # Rounding is no trend.
    margin = float(means.margin(weights)) + bias
    with np.errstate(over="ignore"):
        factor, low, high = np.exp([change, change - margin, change + margin]).tolist()
    return Trend(factor, low, high, float(2 * special.stdtr(freedom, -evidence)), tuple(usable))
