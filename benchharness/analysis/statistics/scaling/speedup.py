"""The speed-up: the data that the baseline needs to reach a loss, over the data that reached it."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from benchharness.analysis.statistics.scaling.loss_curves import LossCurve, fit_curves, local_curves
from benchharness.analysis.statistics.scaling.noise import Means, PooledNoise, Sample


@dataclasses.dataclass(frozen=True)
class Losses:
    """The final losses of one algorithm at one scale and budget. Lower is better."""

    data: float
    sample: Sample
    noise: PooledNoise | None = None

    @functools.cached_property
    def mean(self) -> float:
        return float(np.mean([*self.sample.values()]))


@dataclasses.dataclass(frozen=True)
class Speedup:
    value: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan
    extrapolated: bool = False
    samples: tuple[Sample, ...] = ()
    gradient: tuple[float, ...] = ()
    """Of the value's logarithm, with respect to the mean of each of the `samples`."""
    interpolation_error: float = 0.0
    """A bound, in the value's logarithm."""
    margin: float = 0.0
    """Half the interval's width, in the logarithm, as the noise and the slope there give it."""


class Baseline:
    """The baseline at one scale. It has no `curves` unless more data lowered its loss.

    Args:
        is_bracketed: Whether its budgets were placed where it meets its rivals. A fit to all of
            them would be less true there than a local one, and beyond them nothing is known.
    """

    def __init__(self, budgets: Sequence[Losses], is_bracketed: bool = False) -> None:
        self.is_bracketed = is_bracketed
        by_data = collections.defaultdict(list)
        for losses in budgets:  # With a tuned batch size, two budgets may use the same data.
            by_data[losses.data].append(losses)
        self.points = [min(by_data[data], key=lambda p: p.mean) for data in sorted(by_data)]
        self.curves: list[LossCurve] = []
        if any(point.mean < self.points[0].mean for point in self.points):
            data = np.array([point.data for point in self.points])
            self.curves = fit_curves(data, _means(self.points), may_fit=not is_bracketed)

    @property
    def always_improves(self) -> bool:
        return bool((np.diff([point.mean for point in self.points]) < 0).all())

    def _curves_near(self, loss: float) -> list[LossCurve]:
        if not self.is_bracketed or len(self.points) < 3:
            return self.curves
        data = np.array([point.data for point in self.points])
        around = float(np.clip(self.curves[0].reaches(loss), *np.log(data[[0, -1]])))
        return local_curves(data, _means(self.points), around) or self.curves

    def speedup_of(self, rival: Losses) -> Speedup:
        if not self.curves:
            return Speedup()
        samples = (*(point.sample for point in self.points), rival.sample)
        means, known = _means([*self.points, rival]), [point.mean for point in self.points]
        curves = self._curves_near(rival.mean)
        needed = [curve.reaches(rival.mean) for curve in curves]
        low = high = math.nan
        if means.has_noise:
            ends = [end for curve in curves for end in _interval(curve, means)]
            low, high = min(ends + needed), max(ends + needed)
        if self.is_bracketed and rival.mean < min(known):
            low, high = min(low, math.log(self.points[-1].data)), math.inf
        elif self.is_bracketed and rival.mean > known[0]:
            low, high = -math.inf, max(high, math.log(self.points[0].data))
        value, low, high = (math.exp(x) / rival.data for x in (needed[0], low, high))
        # The curve never rises, so it knows no loss above the first, even if a later one is.
        found = Speedup(value, low, high, not min(known) <= rival.mean <= known[0], samples)
        if not np.isfinite(needed).all():
            return found
        curve = curves[0]
        row = max(int(curve.log_data.searchsorted(needed[0])), 1)
        rise, run = (a[row] - a[row - 1] for a in (curve.losses, curve.log_data))
        gradient = tuple(np.append(-curve.weights[row], 1) * run / rise) if rise else ()
        margin = float(means.margin(np.array(gradient))) if gradient else 0.0
        return dataclasses.replace(
            found, gradient=gradient, interpolation_error=np.ptp(needed), margin=margin
        )


def _means(points: Sequence[Losses]) -> Means:
    return Means.of([point.sample for point in points], [point.noise for point in points])


def _interval(curve: LossCurve, means: Means) -> tuple[float, float]:
    """The range of log D in which a t-test cannot tell the curve from the last of the means.

    This is Fieller's method. Unlike a standard error, it holds where the curve flattens.
    """
    margin = means.margin(np.column_stack([curve.weights, -np.ones(len(curve.weights))]))
    gap = curve.losses - means.values[-1]
    worse, better = np.flatnonzero(gap > margin), np.flatnonzero(gap < -margin)
    low, high = -math.inf, math.inf
    if len(worse):
        is_last = worse[-1] == len(gap) - 1
        low = curve.log_data[-1] if is_last else curve.crossing(gap - margin, worse[-1] + 1)
    if len(better):
        high = curve.crossing(gap + margin, better[0]) if better[0] else curve.log_data[0]
    return float(low), float(high)
