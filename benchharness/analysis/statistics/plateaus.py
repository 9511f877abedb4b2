"""Recognizes a search whose trials all end alike, as when none of them learns anything.

Values are a target's metric with the sign that makes lower better.
"""

import math
from collections.abc import Sequence

from benchharness.plan.dimension import is_rate
from benchharness.results.study_results import Entry, Repeat, WorkloadResults

FAR_BEHIND = 0.25
_ALIKE = 0.02
_MIN_TRIALS, _MIN_RATIO_OF_RATES = 3, 10


def worse_by(share: float, value: float) -> float:
    """The value with that much more loss or error. Infinite if its kind has no known best."""
    perfect = -1 if -1 < value < 0 else 0  # An accuracy, negated.
    return perfect + (1 + share) * (value - perfect) if value > perfect else math.inf


def is_plateau(rates: Sequence[float], values: Sequence[float]) -> bool:
    """Whether widely different rates, down to the lowest, did as well as the best."""
    limit = worse_by(_ALIKE, min(values, default=0))
    alike = [rate for rate, value in zip(rates, values, strict=True) if value <= limit < math.inf]
    if len(alike) < _MIN_TRIALS:
        return False
    return min(alike) == min(rates) and max(alike) >= _MIN_RATIO_OF_RATES * min(alike)


def stuck_repeats(workload: WorkloadResults, entry: Entry) -> int:
    """How many of its searches stayed on a plateau, far behind another search."""
    values = (run.rank.final_value for rival in workload.entries for run in rival.tuning)
    limit = worse_by(FAR_BEHIND, min(filter(math.isfinite, values), default=0))
    return sum(_is_stuck(repeat, limit) for repeat in entry.repeats)


def _is_stuck(repeat: Repeat, limit: float) -> bool:
    done = [run for run in repeat.tuning if run.status == "done"]
    values = [run.rank.final_value for run in done]
    if not done or min(values) <= limit:
        return False
    keys = [key for key in done[0].point.hparams if is_rate(key)]
    columns = ([run.point.hparams.get(key) for run in done] for key in keys)
    return any(
        is_plateau(rates, values)  # type: ignore[arg-type]
        for rates in columns
        if all(isinstance(rate, int | float) for rate in rates)
    )
