"""The critical batch size: B_crit in the fit of the steps to a target, S = S_min (1 + B_crit/B)."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import optimize, special

from benchharness.analysis.statistics.inference import ALPHA
from benchharness.analysis.statistics.rate_transfer import families
from benchharness.analysis.statistics.scaling.noise import Means, Sample, sample_of
from benchharness.results.study_results import Entry, Results

MIN_SIZES = 3
_KEYS = ("batch_size", "total_accumulated_batch_size")
_REACH = math.log(1000)
"""How far beyond the sizes tried the fit looks, in log B."""


@dataclasses.dataclass(frozen=True)
class CriticalBatch:
    steps: Mapping[int, Sample]
    """By batch size."""
    value: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan
    min_steps: float = math.nan
    entries: Sequence[Entry] = ()
    """The algorithm at each size."""

    @property
    def extrapolated(self) -> bool:
        return not (math.isnan(self.value) or min(self.steps) <= self.value <= max(self.steps))


def critical_batches(results: Results) -> dict[str, dict[str, CriticalBatch]]:
    """By workload and algorithm, for each `vary` over the batch size with the objective `steps`."""
    return {
        name: {
            entries[0].name: dataclasses.replace(
                fit_critical_batch(_steps_by_size(entries)), entries=entries
            )
            for entries in zip(*(workload.entries for workload in family), strict=True)
        }
        for (name, key), family in families(results).items()
        if key in _KEYS and family[0].plan.target.objective == "steps"
    }


def _steps_by_size(entries: Sequence[Entry]) -> dict[int, Sample]:
    """Leaves out a size at which any retest missed the target, since its mean is unknown."""
    found = {}
    for entry in entries:
        sizes = {run.point.examples_per_step for run in entry.retests}
        if entry.why_unfinished or entry.failed_searches or len(sizes) > 1:
            continue
        steps = [{run.seed: run.to_target("steps") for run in r.retests} for r in entry.repeats]
        if all(0 < value < math.inf for seeds in steps for value in seeds.values()):
            found[sizes.pop()] = sample_of(steps)
    return dict(sorted(found.items()))


def fit_critical_batch(steps: Mapping[int, Sample]) -> CriticalBatch:
    """Least squares in log S, since the steps span decades.

    The interval is the wider of two: from the noise of the means, and from their scatter around
    the fit, which also shows luck in tuning and a formula that does not hold.
    """
    if len(steps) < MIN_SIZES:
        return CriticalBatch(steps)
    x, means = np.log(list(steps)), Means.of(list(steps.values()))

    def log_min_steps(log_critical: float) -> np.ndarray:
        return np.log(means.values) - np.logaddexp(0, log_critical - x)

    best = optimize.minimize_scalar(
        lambda at: log_min_steps(at).var(), bounds=(x.min() - _REACH, x.max() + _REACH)
    ).x
    weights = np.linalg.pinv(np.column_stack([special.expit(best - x), np.ones(len(x))]))[0]
    scatter = log_min_steps(best).std(ddof=2) * np.linalg.norm(weights)
    margin = np.fmax(
        special.stdtrit(len(x) - 2, 1 - ALPHA / 2) * scatter, means.margin(weights / means.values)
    )
    logs = [best, best - margin, best + margin, log_min_steps(best).mean()]
    with np.errstate(over="ignore"):
        return CriticalBatch(steps, *np.exp(logs).tolist())
