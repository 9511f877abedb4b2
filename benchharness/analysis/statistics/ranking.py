"""Orders a workload's algorithms. A verdict never contradicts this order."""

import math

import numpy as np

from benchharness.analysis.statistics.withholding import why_unjudged
from benchharness.results.study_results import COLUMN_OF, Entry, Run, WorkloadResults


def ranked(workload: WorkloadResults) -> list[Entry]:
    """Best first, by the retest's mean with its diverged runs. Those not judged come last."""
    judged = [entry for entry in workload.entries if not why_unjudged(entry)]
    values = {entry.name: _values(workload, entry, judged) for entry in judged}
    worst = max((v for own in values.values() for v in own if math.isfinite(v)), default=0.0)
    cost = cost_of_divergence(worst)

    def place(entry: Entry) -> tuple[float, float]:
        if (own := values.get(entry.name)) is None:
            return math.inf, math.inf
        is_finite = np.isfinite(own)
        return float(np.where(is_finite, own, cost).mean()), int((~is_finite).sum())

    return sorted(workload.entries, key=place)


def cost_of_divergence(worst: float) -> float:
    """Twice the worst loss, or a score of 0, with the sign that makes lower better.

    So a large lead outweighs a rare divergence, and a small lead does not.
    """
    return worst + abs(worst)


def _values(workload: WorkloadResults, entry: Entry, judged: list[Entry]) -> np.ndarray:
    """Lower is better, and NaN is a divergence. A miss counts as the longest run of any."""
    target = workload.plan.target
    if target.objective == "final":
        values = [target.sign * run.final(workload.metric) for run in entry.retests]
    else:
        done = (run for each in judged for run in each.retests if run.status == "done")
        longest = max((_length(run, target.objective) for run in done), default=0.0)
        values = [
            min(run.to_target(target.objective), longest) if run.status == "done" else math.nan
            for run in entry.retests
        ]
    return np.array(values + [math.nan] * entry.num_lost)


def _length(run: Run, unit: str) -> float:
    return run.point.num_train_steps if unit == "steps" else run.record.last(COLUMN_OF[unit])
