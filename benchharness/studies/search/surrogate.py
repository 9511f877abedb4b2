"""Chooses the next points by their expected improvement under a Gaussian process.

Points are arrays of positions: 0 and 1 are the ends of each range as the user gave it.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import threadpoolctl
from scipy import optimize, special, stats

_NUM_CANDIDATES = 1000
_STAGE_LENGTH = 0.6
"""Short, or a search would stay where only its neighbour's budget or scale does well."""
_NEARLY_BEST = 0.2
"""In standard deviations of the scores."""


@dataclasses.dataclass(frozen=True)
class Prior:
    """What is believed before any trial, for each dimension.

    Attributes:
        start: Where the best value probably is.
        curvature: The expected loss, in standard deviations, at a distance of 1 from `start`.
        length: Over what distance the results probably change.
        choices: For feasible points, how many there are; and 0 for a range.
        is_ordered: Whether neighbouring values are alike.
    """

    start: np.ndarray
    curvature: np.ndarray
    length: np.ndarray
    choices: np.ndarray
    is_ordered: np.ndarray

    def mean(self, x_NxD: np.ndarray) -> np.ndarray:
        return (x_NxD - self.start) ** 2 @ self.curvature

    def snapped(self, x_NxD: np.ndarray) -> np.ndarray:
        """Moves each choice to the middle of its share of the positions."""
        count = np.maximum(self.choices, 1)
        middles = (np.clip(np.floor(x_NxD * count), 0, count - 1) + 0.5) / count
        return np.where(self.choices > 0, middles, x_NxD)

    def features(self, x_NxD: np.ndarray) -> np.ndarray:
        """Unordered choices are one-hot, so that all are equally far apart."""
        columns = [
            x[:, None] if is_ordered else np.eye(count)[(x * count).astype(int)] / 2
            for x, count, is_ordered in zip(x_NxD.T, self.choices, self.is_ordered, strict=True)
        ]
        return np.hstack(columns)

    @property
    def feature_lengths(self) -> np.ndarray:
        return np.repeat(self.length, np.where(self.is_ordered, 1, self.choices))


def scores_by_rank(ranks_N: np.ndarray) -> np.ndarray:
    """As the losses in a bowl are spread. Normal scores would magnify the luck among the best."""
    bowl = stats.chi2(3)
    return (bowl.ppf((ranks_N - 0.5) / len(ranks_N)) - bowl.mean()) / bowl.std()


def scores_by_excess(excess_N: np.ndarray, typical: float) -> np.ndarray:
    """Linear near the best result, so that noise averages out, and logarithmic for outliers."""
    scores = np.log1p(excess_N / typical)
    return (scores - scores.mean()) / scores.std()


class Surrogate:
    """A model of the results so far.

    Args:
        scores_N: Standardized, and lower is better.
        ages_N: 0 for a trial of this search, 1 for one of the search that it starts from, etc.
    """

    def __init__(
        self, prior: Prior, x_NxD: np.ndarray, scores_N: np.ndarray, ages_N: np.ndarray
    ) -> None:
        from sklearn.gaussian_process import kernels  # Slow to import, and not always needed.

        self._prior, self._x, self._scores, self._ages = prior, x_NxD, scores_N, ages_N
        self._offset = float(np.mean(self._scores - prior.mean(x_NxD)))
        self._leaders = x_NxD[np.argsort(scores_N, kind="stable")[:3]]
        lengths = [*prior.feature_lengths, *[_STAGE_LENGTH] * bool(ages_N.any())]
        kernel = kernels.ConstantKernel(6.0) * kernels.Matern(np.array(lengths), nu=2.5)
        self._fit(kernel + kernels.WhiteKernel(0.15), _most_probable)

    def mean(self, x_NxD: np.ndarray) -> np.ndarray:
        predicted = self._process.predict(self._features(x_NxD, np.zeros(len(x_NxD))))
        return (predicted + self._prior.mean(x_NxD) + self._offset).round(9)

    def centre(self, rng: np.random.Generator, low_D: np.ndarray, high_D: np.ndarray) -> np.ndarray:
        """The middle of the region that is nearly best, which noise moves less than the minimum."""
        x = self._samples(rng, low_D, high_D)
        for _ in range(3):
            mean = self.mean(x)
            middle = special.softmax(-mean / _NEARLY_BEST) @ x
            middle = np.where(self._prior.is_ordered, middle, x[mean.argmin()])
            near = middle + 0.15 * rng.normal(size=(_NUM_CANDIDATES, len(middle)))
            x = self._prior.snapped(np.clip(near, low_D, high_D))
        return self._prior.snapped(middle[None])[0].round(6)

    def candidates(
        self, rng: np.random.Generator, low_D: np.ndarray, high_D: np.ndarray
    ) -> np.ndarray:
        """Points within the bounds, the most promising first."""
        x = self._samples(rng, low_D, high_D)
        mean, deviation = self._predict(x)
        z = (self.mean(self._x).min() - mean) / deviation
        improvement = deviation * (z * stats.norm.cdf(z) + stats.norm.pdf(z))
        return x[np.argsort(-improvement.round(9), kind="stable")]

    def expect(self, x_D: np.ndarray) -> None:
        """Adds a point at its predicted score, so that the rest of the round looks elsewhere."""
        self._scores = np.append(self._scores, self.mean(x_D[None]))
        self._x, self._ages = np.vstack([self._x, x_D]), np.append(self._ages, 0)
        self._fit(self._process.kernel_, None)

    def _samples(self, rng: np.random.Generator, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """From everywhere, and from near the best trials."""
        near = self._leaders[rng.integers(len(self._leaders), size=2 * _NUM_CANDIDATES)]
        spread = rng.choice([0.05, 0.15, 0.3], (len(near), 1))
        near = np.clip(near + spread * rng.normal(size=near.shape), low, high)
        anywhere = rng.uniform(low, high, (_NUM_CANDIDATES, len(low)))
        return self._prior.snapped(np.vstack([anywhere, near]))

    def _features(self, x_NxD: np.ndarray, ages_N: np.ndarray) -> np.ndarray:
        features = self._prior.features(x_NxD)
        return np.column_stack([features, ages_N]) if self._ages.any() else features

    def _fit(self, kernel: Any, optimizer: Callable[..., Any] | None) -> None:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.gaussian_process import GaussianProcessRegressor

        residuals = self._scores - self._prior.mean(self._x) - self._offset
        self._process = GaussianProcessRegressor(kernel, optimizer=optimizer)
        # One thread, so that the rounding does not depend on the number of cores.
        with warnings.catch_warnings(), _thread_pools().limit(limits=1):
            warnings.simplefilter("ignore", ConvergenceWarning)
            self._process.fit(self._features(self._x, self._ages), residuals)

    def _predict(self, x_NxD: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean score and its standard deviation, without the noise of one trial."""
        features = self._features(x_NxD, np.zeros(len(x_NxD)))
        mean, deviation = self._process.predict(features, return_std=True)
        variance = np.maximum(deviation**2 - self._process.kernel_.k2.noise_level, 1e-9)
        return mean + self._prior.mean(x_NxD) + self._offset, np.sqrt(variance)


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    """Finding them takes longer than a fit."""
    return threadpoolctl.ThreadpoolController()


def _most_probable(
    objective: Callable[..., Any], initial: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, float]:
    """A few trials cannot fix the kernel, so its logarithms get a normal prior where they start."""

    def penalized(theta: np.ndarray) -> tuple[float, np.ndarray]:
        (value, gradient), offset = objective(theta), (theta - initial) / 0.7
        return value + offset @ offset / 2, gradient + offset / 0.7

    found = optimize.minimize(penalized, initial, jac=True, bounds=bounds, method="L-BFGS-B")
    return found.x.round(3), found.fun
