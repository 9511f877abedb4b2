"""Decides the verdicts: which of two algorithms is better on a workload, from their retests."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection

import numpy as np

from benchharness.analysis.results.manifest import UNDECIDED
from benchharness.analysis.results.study_results import COLUMN_OF, Entry, Run, WorkloadResults
from benchharness.analysis.statistics import inference


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """A row of `comparisons.csv`. Differences are a's values minus b's."""

    workload: str
    algorithm_a: str
    algorithm_b: str
    difference: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan
    p_value: float = math.nan
    verdict: str = UNDECIDED
    measure: str
    test: str = ""
    scope: str = ""
    unadjusted_p_value: float = math.nan
    detectable_difference: float = math.nan
    budget: float = math.nan
    withheld: str = ""


def compare(workload: WorkloadResults, candidates: Collection[str] = ()) -> list[Comparison]:
    """Tests every pair of algorithms, or with `candidates` every pair that has one of them.

    The algorithm that is ahead wins if its Holm-adjusted p-value is below `inference.ALPHA`.
    Otherwise the verdict is `undecided`.
    """
    pairs = [
        (a, b) if not candidates or a.name in candidates else (b, a)
        for a, b in itertools.combinations(workload.entries, 2)
        if not candidates or a.name in candidates or b.name in candidates
    ]
    tested = [_test(workload, a, b, inference.ALPHA / len(pairs)) for a, b in pairs]
    adjusted = inference.holm([row.unadjusted_p_value for row in tested])
    return [
        dataclasses.replace(row, p_value=p, detectable_difference=math.nan)
        if p < inference.ALPHA
        else dataclasses.replace(row, p_value=p, verdict=UNDECIDED)
        for row, p in zip(tested, adjusted, strict=True)
    ]


def measure_of(workload: WorkloadResults) -> str:
    objective = workload.plan.target.objective
    return workload.metric if objective == "final" else f"{objective}_to_target"


def _test(workload: WorkloadResults, a: Entry, b: Entry, strictest_alpha: float) -> Comparison:
    """A paired t-test, or a sign test if runs diverged. `verdict` is whichever is ahead."""
    target, runs = workload.plan.target, [*a.retests, *b.retests]
    row = Comparison(
        workload=workload.plan.name,
        algorithm_a=a.name,
        algorithm_b=b.name,
        measure=measure_of(workload),
    )
    if why_withheld := a.why_withheld or b.why_withheld:
        return dataclasses.replace(row, withheld=why_withheld)
    if target.objective == "final":
        sign, budget = target.sign, math.nan
        one, other = (_by_repeat(e, lambda run: run.final(workload.metric)) for e in (a, b))
    else:
        sign, budget = 1, _shared_budget(runs, target.objective)
        one, other = (
            _by_repeat(e, lambda run: min(run.to_target(target.objective), budget)) for e in (a, b)
        )
    differences = inference.independent_values((one - other).tolist())
    mean, low, high = inference.mean_interval(differences)
    row = dataclasses.replace(row, difference=mean, ci_low=low, ci_high=high, budget=budget)
    if not (np.isfinite(one).all() and np.isfinite(other).all()):
        # Count seeds, since a sign test on a few repeats cannot reach p < 0.05.
        one, other = (np.where(np.isfinite(v), sign * v, np.inf).ravel() for v in (one, other))
        signs = (one > other).astype(int) - (one < other)
        return dataclasses.replace(
            row,
            verdict=a.name if signs.sum() < 0 else b.name,
            test="sign",
            scope="configurations",
            unadjusted_p_value=inference.sign_test(signs),
        )
    if len(differences) < 2:
        return dataclasses.replace(row, withheld="a test needs num_seeds of 2 or more")
    return dataclasses.replace(
        row,
        verdict=a.name if sign * mean < 0 else b.name,
        test="paired_t",
        scope="algorithms" if len(a.repeats) >= inference.MIN_REPEATS else "configurations",
        unadjusted_p_value=inference.t_test(differences),
        detectable_difference=inference.detectable_difference(differences, strictest_alpha),
    )


def _by_repeat(entry: Entry, value: Callable[[Run], float]) -> np.ndarray:
    return np.array([[value(run) for run in repeat.retests] for repeat in entry.repeats])


def _shared_budget(runs: list[Run], unit: str) -> float:
    """The steps or seconds that every run was allowed. A miss is counted as this budget."""
    ends = [run.record.last(COLUMN_OF[unit]) for run in runs]
    limits = [
        end
        for run, end in zip(runs, ends, strict=True)
        if run.record.metadata["stop_reason"] in ("num_train_steps", "max_train_secs")
        and run.status == "done"
        and math.isinf(run.to_target(unit))
    ]
    if unit == "steps":
        return float(min(limits + [run.point.num_train_steps for run in runs]))
    longest = max((end for end in ends if math.isfinite(end)), default=0.0)
    return min([*limits, runs[0].workload.max_train_secs or longest])
