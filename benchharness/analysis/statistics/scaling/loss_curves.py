"""The baseline's final loss as a function of its data: a power law, or an interpolation."""

import dataclasses
import math

import numpy as np
from scipy import interpolate, optimize, special

from benchharness.analysis.statistics.inference import ALPHA
from benchharness.analysis.statistics.scaling.noise import Means

MIN_BUDGETS_TO_FIT = 4
_REACH = math.log(1000)
"""A curve extends this far beyond the budgets, in log D. Further out, the answer is 0 or inf."""
_GRID_SIZE = 801
_BENDS_OF_LOG_LOSS, _BENDS = (0.3, 0, 0.6), (0.5, 0, 1)
"""B in a D^-B + c, where 0 stands for a line in log D."""
_EXPONENTS = (0.005, 5.0)
_MAX_MISS = 0.02
"""Without seeds, a law must reach each loss at its own budget to within this, in log D."""


@dataclasses.dataclass(frozen=True)
class LossCurve:
    """A loss that never rises, tabulated over log D."""

    log_data: np.ndarray
    losses: np.ndarray
    weights: np.ndarray
    """The derivative of each loss with respect to the mean loss at each budget."""
    exponent: float = math.nan
    """B of the power law, or NaN for an interpolation."""

    def reaches(self, loss: float) -> float:
        """The log D at which the curve first gets to `loss`."""
        if not self.losses[0] > loss >= self.losses[-1]:
            return -math.inf if loss >= self.losses[0] else math.inf
        return self.crossing(self.losses - loss, int(np.argmax(self.losses <= loss)))

    def crossing(self, values: np.ndarray, index: int) -> float:
        """The log D at which `values` are 0, between `index` and the entry before it."""
        before, after = values[index - 1 : index + 1]
        low, high = self.log_data[index - 1 : index + 1]
        return float(low + (high - low) * before / (before - after))


def fit_curves(data: np.ndarray, means: Means, may_fit: bool) -> list[LossCurve]:
    """The curve that gives the estimate, then any that bounds the error of interpolating.

    Args:
        data: Two or more amounts, ascending.
        means: The losses at those amounts.
        may_fit: Whether one power law may stand for them all.
    """
    x = np.log(data)
    grid = _grid(x)
    exponent = _best_exponent(x, means.values)
    may_fit &= len(x) >= MIN_BUDGETS_TO_FIT
    if may_fit and (law := _power_law(x, means, exponent, grid)):
        return [law]
    losses, weights = _interpolation(x, means.values, grid)
    # Interpolating in D^-B is exact for a power law, so the gap between the two estimates the
    # error, and twice the gap bounds it. Two budgets show no B, and 1 is above the usual ones.
    bend, safety = (exponent or 1, 2) if len(x) > 2 else (1, 1)
    known, at = (-np.exp(bend * (x[0] - each)) for each in (x, grid))
    bent_losses, bent_weights = _interpolation(known, means.values, at)
    bound = np.minimum.accumulate(losses + safety * (bent_losses - losses))
    return [LossCurve(grid, losses, weights), LossCurve(grid, bound, bent_weights)]


def local_curves(data: np.ndarray, means: Means, around: float) -> list[LossCurve]:
    """Least-squares fits to the three budgets nearest to the log D `around`, as in `fit_curves`.

    Two close budgets give a noisy slope, so an interpolation between them gives a wide interval.
    The bend is not fitted: one curve has a usual one, and two more have the extremes. Empty if none
    of them falls, or comes close enough to the means.
    """
    x, is_positive = np.log(data), means.values.min() > 0
    is_near = np.isin(np.arange(len(x)), np.argsort(abs(x - around), kind="stable")[:3])
    values = np.log(means.values) if is_positive else means.values
    grid, curves, misses = _grid(x), [], []

    def design(at: np.ndarray, bend: float) -> np.ndarray:
        return np.column_stack([np.ones(len(at)), special.boxcox(np.exp(at - around), -bend)])

    for bend in _BENDS_OF_LOG_LOSS if is_positive else _BENDS:
        inverse = np.linalg.pinv(design(x, bend) * is_near[:, None])
        if inverse[1] @ values >= 0:
            return []
        weights = design(grid, bend) @ inverse
        losses = weights @ values
        if is_positive:
            losses = np.exp(np.minimum(losses, 100))
            weights *= losses[:, None] / means.values
        curves.append(LossCurve(grid, losses, weights))
        row = grid.searchsorted(x[middle := np.flatnonzero(is_near)[1]])
        noise = means.margin(weights[row] - np.eye(len(x))[middle]) if means.has_noise else 0
        misses.append((losses[row] - means.values[middle]) / max(float(noise), 1e-9))
    return [] if min(misses) > 1 or max(misses) < -1 else curves


def _grid(x: np.ndarray) -> np.ndarray:
    return np.union1d(np.linspace(x[0] - _REACH, x[-1] + _REACH, _GRID_SIZE), x)


def _linear_fit(x: np.ndarray, losses: np.ndarray, exponent: float) -> tuple[np.ndarray, ...]:
    """a and c of a D^-B + c, with D in units of the first budget, and the residuals."""
    design = np.column_stack([np.exp(-exponent * (x - x[0])), np.ones(len(x))])
    coefficients = np.linalg.lstsq(design, losses)[0]
    return coefficients, losses - design @ coefficients


def _best_exponent(x: np.ndarray, losses: np.ndarray) -> float | None:
    """B by least squares, which needs no starting point. None if the losses do not bend so."""
    exponent = optimize.minimize_scalar(
        lambda exponent: np.sum(_linear_fit(x, losses, exponent)[1] ** 2),
        bounds=_EXPONENTS,
        options={"xatol": 1e-9},
    ).x
    return None if np.isclose(exponent, _EXPONENTS, rtol=1e-3).any() else float(exponent)


def _power_law(
    x: np.ndarray, means: Means, exponent: float | None, grid: np.ndarray
) -> LossCurve | None:
    """None if the law rises, or misses the means."""
    if exponent is None:
        return None

    def jacobian(at: np.ndarray) -> np.ndarray:
        power = np.exp(-exponent * (at - x[0]))
        return np.column_stack([power, (at - x[0]) * power, np.ones(len(at))])

    (a, c), residuals = _linear_fit(x, means.values, exponent)
    inverse = np.linalg.pinv(jacobian(x))
    slopes = a * exponent * jacobian(x)[:, 0]
    if a <= 0 or _misses(residuals, slopes, np.eye(len(x)) - jacobian(x) @ inverse, means):
        return None
    return LossCurve(grid, a * jacobian(grid)[:, 0] + c, jacobian(grid) @ inverse, exponent)


def _misses(
    residuals: np.ndarray, slopes: np.ndarray, projection: np.ndarray, means: Means
) -> bool:
    """An F-test for lack of fit. `projection` takes the means to the residuals."""
    # Where the curve is flat, a small miss in the loss is a large one in the data.
    if (abs(residuals) <= slopes * (1e-4 if means.has_noise else _MAX_MISS)).all():
        return False
    if not means.has_noise:
        return True
    freedom = len(residuals) - 3
    critical = special.fdtri(freedom, freedom * (means.counts.min() - 1), 1 - ALPHA)
    return bool(residuals @ residuals > critical * np.trace(projection @ means.covariance))


def _interpolation(
    known: np.ndarray, losses: np.ndarray, at: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Monotone cubic values, continued along the outer chords, and their derivatives."""
    step = 1e-6 * np.ptp(losses)
    nudged = np.column_stack([losses, losses[:, None] + step * np.eye(len(losses))])
    # Where more data did not help, the baseline could have used less.
    best = np.minimum.accumulate(nudged)
    inside = np.clip(at, known[0], known[-1])
    slopes = np.diff(best, axis=0) / np.diff(known)[:, None]
    beyond = (at - inside)[:, None] * slopes[np.where(at < known[0], 0, -1)]
    values = interpolate.PchipInterpolator(known, best)(inside) + beyond
    return values[:, 0], (values[:, 1:] - values[:, :1]) / step
