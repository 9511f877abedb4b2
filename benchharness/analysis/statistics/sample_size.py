"""How large a sample would decide a pair 80% of the time, if the truth is what was seen.

Each function returns infinity if `MAX_SIZE` is not enough.
"""

import bisect
import math
from collections.abc import Callable

import numpy as np
from scipy import special

from benchharness.analysis.statistics import inference

MAX_SIZE = 1000


def for_a_winner(differences: np.ndarray, margin: float, alpha: float) -> float:
    if inference.are_equal(differences):
        return _smallest(lambda size: inference.p_of_equal_differences(size) < alpha)
    effect, deviation = abs(differences.mean()), differences.std(ddof=1)

    def is_enough(size: int) -> bool:
        error = deviation / math.sqrt(size)
        beyond_margin = special.ndtr((effect - margin) / error)
        return min(_power(effect / error, size, alpha / 2), beyond_margin) >= inference.POWER

    return _smallest(is_enough)


def for_equivalence(mean: float, deviation: float, margin: float) -> float:
    def is_enough(size: int) -> bool:
        error = deviation / math.sqrt(size)
        powers = (
            _power(room / error, size, inference.ALPHA) for room in (margin - mean, margin + mean)
        )
        return sum(powers) - 1 >= inference.POWER

    return _smallest(is_enough) if deviation else math.inf


def _power(shift: float, size: int, alpha: float) -> float:
    """Of a one-sided t-test. SciPy gives NaN far out in the tail, where a miss has no chance."""
    miss = special.nctdtr(size - 1, shift, special.stdtrit(size - 1, 1 - alpha))
    return 1.0 if math.isnan(miss) else 1 - float(miss)


def _smallest(is_enough: Callable[[int], bool]) -> float:
    size = bisect.bisect_left(range(MAX_SIZE + 1), True, lo=2, key=is_enough)
    return size if size <= MAX_SIZE else math.inf
