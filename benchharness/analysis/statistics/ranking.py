"""Orders a workload's algorithms, and groups those that the tests cannot tell apart."""

import math
from collections.abc import Sequence

import numpy as np

from benchharness.analysis.results.manifest import UNDECIDED
from benchharness.analysis.results.study_results import Entry, WorkloadResults
from benchharness.analysis.statistics.pairing import shared_budget
from benchharness.analysis.statistics.verdicts import Comparison


def ranked(workload: WorkloadResults) -> list[Entry]:
    """Best first, by the retest's mean. Divergence ranks behind that, and no verdict last."""
    target = workload.plan.target
    runs = [run for entry in workload.entries if not entry.why_withheld for run in entry.retests]
    is_final = target.objective == "final"
    budget = shared_budget(runs, target.objective) if runs and not is_final else math.inf

    def place(entry: Entry) -> tuple[float, float]:
        if entry.why_withheld:
            return math.inf, math.inf
        if not is_final:
            times = [min(run.to_target(target.objective), budget) for run in entry.retests]
            return 0, float(np.mean(times))
        values = np.array([target.sign * run.final(workload.metric) for run in entry.retests])
        finite = values[np.isfinite(values)]
        return len(values) - len(finite), float(finite.mean()) if len(finite) else math.inf

    return sorted(workload.entries, key=place)


def groups(names: Sequence[str], comparisons: Sequence[Comparison]) -> dict[str, range]:
    """The longest stretches of the ranking `names` in which no pair has a winner, by letter.

    Empty unless every pair was compared. An algorithm without a verdict is in no group.
    """
    if 2 * len(comparisons) < len(names) * (len(names) - 1):
        return {}
    tested = {frozenset((r.algorithm_a, r.algorithm_b)): r for r in comparisons if not r.withheld}
    judged = set().union(*tested)
    names = [name for name in names if name in judged]  # The others rank last.
    if 2 * len(tested) < len(names) * (len(names) - 1):  # With one seed, only some pairs are.
        return {}
    stretches: list[range] = []
    for first in range(len(names)):
        end = max(first + 1, stretches[-1].stop if stretches else 0)
        while end < len(names) and all(
            tested[frozenset((name, names[end]))].verdict == UNDECIDED for name in names[first:end]
        ):
            end += 1
        if not stretches or end > stretches[-1].stop:
            stretches.append(range(first, end))
    return {_letter(index): stretch for index, stretch in enumerate(stretches)}


def _letter(index: int) -> str:
    """A to Z, then A2."""
    return chr(ord("A") + index % 26) + (str(index // 26 + 1) if index >= 26 else "")
