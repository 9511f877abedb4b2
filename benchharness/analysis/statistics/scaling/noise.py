"""The noise of a weighted sum of means, whose seeds or repeats may be shared."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from benchharness.analysis.statistics.inference import ALPHA, MIN_REPEATS

Sample = Mapping[Any, float]
"""Independent values, each under its seed or repeat."""


def sample_of(by_repeat: Sequence[Mapping[int, float]]) -> Sample:
    """Each repeat's mean, or with too few repeats each seed's value."""
    if len(by_repeat) >= MIN_REPEATS:
        return {i: float(np.mean([*seeds.values()])) for i, seeds in enumerate(by_repeat)}
    return {seed: value for seeds in by_repeat for seed, value in seeds.items()}


class Group(NamedTuple):
    """Means whose variances are estimated together, with so many degrees of freedom."""

    members: np.ndarray
    freedom: float


@dataclasses.dataclass(frozen=True, eq=False)
class PooledNoise:
    """The noise of one algorithm, from all its budgets.

    Algorithms are not pooled with each other, since one may be far noisier.

    Attributes:
        variance: Of one repeat's log loss.
        correlation: Between a repeat's results at two budgets, whose searches are related.
    """

    variance: float
    correlation: float
    freedom: float

    @classmethod
    def of(cls, samples: Sequence[Sample], first: int | None = None) -> Self | None:
        """From the `first` repeats. None unless the samples have the same ones, two or more."""
        if not samples or any(sample.keys() != samples[0].keys() for sample in samples):
            return None
        rows = np.array([list(sample.values()) for sample in samples])[:, :first]
        (budgets, count), means = rows.shape, rows.mean(axis=1, keepdims=True)
        if count < 2 or not means.all():
            return None
        covariance = np.atleast_2d(np.cov(rows / abs(means)))
        if not (variance := np.trace(covariance) / budgets):
            return None
        between = (covariance.sum() - budgets * variance) / max(budgets * (budgets - 1), 1)
        correlation = max(between / variance, 0)
        return cls(
            variance, correlation, (count - 1) * budgets / (1 + (budgets - 1) * correlation**2)
        )


@dataclasses.dataclass(frozen=True)
class Means:
    values: np.ndarray
    covariance: np.ndarray
    """Of the means. NaN unless every sample has two or more values."""
    counts: np.ndarray
    groups: Sequence[Group]
    """They are independent of each other."""

    @classmethod
    def of(cls, samples: Sequence[Sample], pools: Sequence[PooledNoise | None] = (None,)) -> Self:
        """Samples are paired if all have the same seeds, and otherwise count as independent.

        Args:
            pools: The noise of each sample. It takes the place of their own, if all have one.
        """
        columns = [np.array([sample[key] for key in sorted(sample, key=str)]) for sample in samples]
        counts = np.array([len(column) for column in columns])
        values, size = np.array([column.mean() for column in columns]), len(samples)
        groups = [Group(np.ones(size, bool), counts.min() - 1)]
        if counts.min() < 2:
            covariance = np.full((size, size), np.nan)
        elif all(pools):
            covariance, groups, scale = np.zeros((size, size)), [], abs(values) / np.sqrt(counts)
            for pool in filter(None, dict.fromkeys(pools)):
                groups.append(Group(np.array([own is pool for own in pools]), pool.freedom))
                errors = groups[-1].members * scale * np.sqrt(pool.variance)
                covariance += np.outer(errors, errors) * np.maximum(np.eye(size), pool.correlation)
        elif all(sample.keys() == samples[0].keys() for sample in samples):
            covariance = np.atleast_2d(np.cov(columns)) / counts[0]
        else:
            covariance = np.diag([column.var(ddof=1) / len(column) for column in columns])
            groups = list(map(Group, np.eye(size, dtype=bool), counts - 1))
        return cls(values, covariance, counts, groups)

    @property
    def has_noise(self) -> bool:
        return bool(self.counts.min() > 1)

    def error(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The standard error of `weights @ values`, and its degrees of freedom."""
        own = [weights * group.members for group in self.groups]
        parts = np.maximum([((each @ self.covariance) * each).sum(-1) for each in own], 0)
        freedoms = np.array([group.freedom for group in self.groups], float)
        variance = parts.sum(0)
        if len(self.groups) == 1:
            return np.sqrt(variance), freedoms[0]
        spread = np.maximum((1 / freedoms) @ parts**2, np.finfo(float).tiny)  # As Welch does.
        return np.sqrt(variance), np.maximum(variance**2 / spread, freedoms.min())

    def margin(self, weights: np.ndarray) -> np.ndarray:
        """Half the width of the 95% interval of `weights @ values`."""
        error, freedom = self.error(weights)
        return special.stdtrit(freedom, 1 - ALPHA / 2) * error
