"""Chooses the next points by their expected improvement under a Gaussian process.

Points are arrays of positions: 0 and 1 are the ends of each range as the user gave it.
"""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import threadpoolctl
from scipy import optimize, stats

_NUM_CANDIDATES = 1000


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


class Surrogate:
    """A model of the results so far. Only their ranks count, so outliers and divergence fit in."""

    def __init__(self, prior: Prior, x_NxD: np.ndarray, ranks_N: np.ndarray) -> None:
        from sklearn.gaussian_process import kernels  # Slow to import, and not always needed.

        self._prior, self._x = prior, x_NxD
        # As the losses in a bowl are spread. Normal scores would magnify the luck among the best.
        bowl = stats.chi2(3)
        self._scores = (bowl.ppf((ranks_N - 0.5) / len(ranks_N)) - bowl.mean()) / bowl.std()
        self._offset = float(np.mean(self._scores - prior.mean(x_NxD)))
        self._leaders = x_NxD[np.argsort(ranks_N, kind="stable")[:3]]
        kernel = kernels.ConstantKernel(6.0) * kernels.Matern(prior.feature_lengths, nu=2.5)
        kernel += kernels.WhiteKernel(0.15)
        self._fit(kernel, _most_probable)

    def candidates(
        self, rng: np.random.Generator, low_D: np.ndarray, high_D: np.ndarray
    ) -> np.ndarray:
        """Points within the bounds, the most promising first."""
        shape = _NUM_CANDIDATES, len(low_D)
        near = self._leaders[rng.integers(len(self._leaders), size=2 * _NUM_CANDIDATES)]
        spread = rng.choice([0.05, 0.15, 0.3], (len(near), 1))
        near = near + spread * rng.normal(size=near.shape)
        x = np.vstack([rng.uniform(low_D, high_D, shape), np.clip(near, low_D, high_D)])
        x = self._prior.snapped(x)
        mean, deviation = self._predict(x)
        z = (self._predict(self._x)[0].min() - mean) / deviation
        improvement = deviation * (z * stats.norm.cdf(z) + stats.norm.pdf(z))
        return x[np.argsort(-improvement.round(9), kind="stable")]

    def expect(self, x_D: np.ndarray) -> None:
        """Adds a point at its predicted score, so that the rest of the round looks elsewhere."""
        self._scores = np.append(self._scores, self._predict(x_D[None])[0])
        self._x = np.vstack([self._x, x_D])
        self._fit(self._process.kernel_, None)

    def _fit(self, kernel: Any, optimizer: Callable[..., Any] | None) -> None:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.gaussian_process import GaussianProcessRegressor

        residuals = self._scores - self._prior.mean(self._x) - self._offset
        self._process = GaussianProcessRegressor(kernel, optimizer=optimizer)
        # One thread, so that the rounding does not depend on the number of cores.
        with warnings.catch_warnings(), threadpoolctl.threadpool_limits(1):
            warnings.simplefilter("ignore", ConvergenceWarning)
            self._process.fit(self._prior.features(self._x), residuals)

    def _predict(self, x_NxD: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean score and its standard deviation, without the noise of one trial."""
        mean, deviation = self._process.predict(self._prior.features(x_NxD), return_std=True)
        variance = np.maximum(deviation**2 - self._process.kernel_.k2.noise_level, 1e-9)
        return mean + self._prior.mean(x_NxD) + self._offset, np.sqrt(variance)


def _most_probable(
    objective: Callable[..., Any], initial: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, float]:
    """A few trials cannot fix the kernel, so its logarithms get a normal prior where they start."""

    def penalized(theta: np.ndarray) -> tuple[float, np.ndarray]:
        (value, gradient), offset = objective(theta), (theta - initial) / 0.7
        return value + offset @ offset / 2, gradient + offset / 0.7

    found = optimize.minimize(penalized, initial, jac=True, bounds=bounds, method="L-BFGS-B")
    return found.x.round(3), found.fun
