"""The retests of two algorithms, as the numbers that a test compares."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
import pandas as pd

from benchharness.analysis.statistics import inference
from benchharness.analysis.statistics.ranking import cost_of_divergence
from benchharness.results.study_results import COLUMN_OF, Entry, Run, WorkloadResults

ROUNDING = 1e-6
"""The relative error of a float32 metric."""
_SAME_LOSS = 1e-3
_SHARE_OF_DEVIATION = 0.1
_SHARE_OF_VALUE = 1e-4
_DEVIATIONS_BEHIND = 3


@dataclasses.dataclass(frozen=True)
class Pair:
    """Needs every retest of both to have finished, and some of them not to have diverged."""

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
        return math.nan if is_final else _shared_budget(self._runs, self._objective)

    @functools.cached_property
    def measured(self) -> np.ndarray:
        """Shaped (2, repeats, seeds). A diverged run is NaN, and a miss counts as the budget."""
        if self._objective == "final":
            return self._each(lambda run: run.final(self.workload.metric), math.nan)
        return np.minimum(self._to_target, self.budget)

    @functools.cached_property
    def margin(self) -> float:
        """`target.margin`, or else a tenth of the pooled standard deviation over seeds."""
        if (given := self.workload.plan.target.margin) is not None:
            return float(given)
        size = float(np.abs(self.measured[np.isfinite(self.measured)]).mean())
        _, repeats, seeds = self.measured.shape
        # With one seed in each repeat, the repeats are the seeds.
        groups = self.measured.reshape(-1, seeds if seeds > 1 else repeats)
        if (deviation := inference.pooled_deviation(groups)) > ROUNDING * size:
            return _SHARE_OF_DEVIATION * deviation
        return _SHARE_OF_VALUE * size  # The seed changes nothing, and rounding must still not win.

    @functools.cached_property
    def values(self) -> np.ndarray:
        """`measured`, with a diverged run clearly behind the pair's worst result.

        It is only just behind, since an outlier would drown a t-test, and a loser could escape its
        verdict by diverging. Where that would change the leader, it counts as in the ranking.
        """
        if (is_finite := np.isfinite(self.measured)).all():
            return self.measured
        sign = objective_sign(self.workload)
        worst = (sign * self.measured[is_finite]).max()
        spread = inference.pooled_deviation(self.measured.reshape(2, -1))
        spread = max(spread, _SHARE_OF_VALUE * (abs(worst) or 1))
        just_behind = worst + self.margin + _DEVIATIONS_BEHIND * spread
        mild, harsh = (
            np.where(is_finite, self.measured, sign * value)
            for value in (just_behind, max(just_behind, cost_of_divergence(worst)))
        )
        return mild if np.mean(mild[0] - mild[1]) * np.mean(harsh[0] - harsh[1]) > 0 else harsh

    @property
    def caution(self) -> int:
        """The factor on p. Divergences make results lumpy, and a plain t-test then errs in 7%."""
        return 1 if np.isfinite(self.measured).all() else 2

    @functools.cached_property
    def differences(self) -> np.ndarray:
        """a's minus b's: one for each seed, or with enough repeats for each repeat."""
        return inference.independent_values((self.values[0] - self.values[1]).tolist())

    @functools.cached_property
    def missed(self) -> np.ndarray:
        """For each value, whether it is only a lower bound."""
        if self._objective == "final":
            return ~np.isfinite(self.measured)
        return self._to_target > self.budget

    @functools.cached_property
    def _to_target(self) -> np.ndarray:
        return self._each(lambda run: run.to_target(self._objective), math.inf)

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
        if self.a.num_lost or self.b.num_lost:
            return False
        pairs = zip(self.a.retests, self.b.retests, strict=True)
        return all(_same_losses(one.record.reports, other.record.reports) for one, other in pairs)

    def _each(self, value: Callable[[Run], float], if_lost: float) -> np.ndarray:
        return np.array(
            [
                [[*map(value, r.retests), *[if_lost] * r.num_lost] for r in entry.repeats]
                for entry in (self.a, self.b)
            ]
        )


def objective_sign(workload: WorkloadResults) -> int:
    """1 if less of the verdict's measure is better, and -1 if more is."""
    target = workload.plan.target
    return target.sign if target.objective == "final" else 1


def _shared_budget(runs: list[Run], unit: str) -> float:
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
