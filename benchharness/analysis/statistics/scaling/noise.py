"""The noise of a weighted sum of means, whose seeds or repeats may be shared."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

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


@dataclasses.dataclass(frozen=True)
class Means:
    values: np.ndarray
    covariance: np.ndarray
    """Of the means. NaN unless every sample has two or more values."""
    counts: np.ndarray
    is_paired: bool

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> Self:
        """Samples are paired if all have the same seeds, and otherwise count as independent."""
        columns = [np.array([sample[key] for key in sorted(sample, key=str)]) for sample in samples]
        counts = np.array([len(column) for column in columns])
        is_paired = all(sample.keys() == samples[0].keys() for sample in samples)
        if counts.min() < 2:
            covariance = np.full((len(samples), len(samples)), np.nan)
        elif is_paired:
            covariance = np.atleast_2d(np.cov(columns)) / counts[0]
        else:
            covariance = np.diag([column.var(ddof=1) / len(column) for column in columns])
        return cls(np.array([column.mean() for column in columns]), covariance, counts, is_paired)

    @property
    def has_noise(self) -> bool:
        return bool(self.counts.min() > 1)

    def error(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The standard error of `weights @ values`, and its degrees of freedom."""
        variance = np.maximum(((weights @ self.covariance) * weights).sum(-1), 0)
        least = np.array(self.counts.min() - 1.0)
        if self.is_paired or not self.has_noise:
            return np.sqrt(variance), least
        parts = weights**2 * np.diag(self.covariance)  # Welch and Satterthwaite.
        spread = np.maximum((parts**2 / (self.counts - 1)).sum(-1), np.finfo(float).tiny)
        return np.sqrt(variance), np.maximum(variance**2 / spread, least)

    def margin(self, weights: np.ndarray) -> np.ndarray:
        """Half the width of the 95% interval of `weights @ values`."""
        error, freedom = self.error(weights)
        return special.stdtrit(freedom, 1 - ALPHA / 2) * error
