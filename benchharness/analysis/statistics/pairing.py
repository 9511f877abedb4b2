"""The retests of two algorithms, as the numbers that a test compares."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
import pandas as pd

from benchharness.analysis.results.study_results import COLUMN_OF, Entry, Run, WorkloadResults
from benchharness.analysis.statistics import inference

ROUNDING = 1e-6
"""The relative error of a float32 metric."""
_SAME_LOSS = 1e-3


@dataclasses.dataclass(frozen=True)
class Pair:
    """Needs every retest of both to have finished."""

    workload: WorkloadResults
    a: Entry
    b: Entry

    @property
    def _objective(self) -> str:
        return self.workload.plan.target.objective

    @property
    def _runs(self) -> list[Run]:
        return [*self.a.retests, *self.b.retests]

    @functools.cached_property
    def budget(self) -> float:
        """NaN if final values are compared."""
        is_final = self._objective == "final"
        return math.nan if is_final else shared_budget(self._runs, self._objective)

    @functools.cached_property
    def values(self) -> np.ndarray:
        """Shaped (2, repeats, seeds). A diverged run is NaN, and a miss counts as the budget."""
        if self._objective == "final":
            return self._each(lambda run: run.final(self.workload.metric))
        return self._each(lambda run: min(run.to_target(self._objective), self.budget))

    @functools.cached_property
    def differences(self) -> np.ndarray:
        """a's minus b's: one for each seed, or with enough repeats for each repeat."""
        return inference.independent_values((self.values[0] - self.values[1]).tolist())

    @functools.cached_property
    def missed(self) -> np.ndarray:
        """For each value, whether it is only a lower bound."""
        if self._objective == "final":
            return np.zeros(self.values.shape, bool)
        return self._each(lambda run: run.to_target(self._objective) > self.budget)

    def resolution(self) -> float:
        """The smallest gap between reported values, such as one example of an error rate."""
        column = COLUMN_OF.get(self._objective, self.workload.metric)
        values = np.concatenate([run.record.reports[column].to_numpy(float) for run in self._runs])
        values = np.unique(values[np.isfinite(values)])
        gaps = np.diff(values)
        gaps = gaps[gaps > ROUNDING * abs(values[1:])]
        return float(gaps.min()) if len(gaps) else 0.0

    def has_same_losses(self) -> bool:
        """Whether the two took the same path on every seed, as two copies of an algorithm do."""
        pairs = zip(self.a.retests, self.b.retests, strict=True)
        return all(_same_losses(one.record.reports, other.record.reports) for one, other in pairs)

    def _each(self, value: Callable[[Run], float]) -> np.ndarray:
        repeats = (entry.repeats for entry in (self.a, self.b))
        return np.array([[list(map(value, r.retests)) for r in own] for own in repeats])


def objective_sign(workload: WorkloadResults) -> int:
    """1 if less of the verdict's measure is better, and -1 if more is."""
    target = workload.plan.target
    return target.sign if target.objective == "final" else 1


def shared_budget(runs: list[Run], unit: str) -> float:
    """The steps or seconds that every run was allowed. A miss is counted as this budget."""
    ends = [run.record.last(COLUMN_OF[unit]) for run in runs]
    limits = [
        end
        for run, end in zip(runs, ends, strict=True)
        if run.record.metadata.get("stop_reason") in ("num_train_steps", "max_train_secs")
        and run.status == "done"
        and math.isinf(run.to_target(unit))
    ]
    if unit == "steps":
        return float(min(limits + [run.point.num_train_steps for run in runs]))
    longest = max((end for end in ends if math.isfinite(end)), default=0.0)
    return min([*limits, runs[0].workload.max_train_secs or longest])


def _same_losses(one: pd.DataFrame, other: pd.DataFrame) -> bool:
    losses = [name for name in one if name in other and (name == "train_cost" or "loss" in name)]
    if not losses or len(one) != len(other):
        return False
    return all(
        np.allclose(one[name].to_numpy(float), other[name].to_numpy(float), _SAME_LOSS, 0, True)
        for name in losses
    )
