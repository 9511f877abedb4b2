"""Puts a workload's verdicts into a sentence. `statistics/verdicts.py` decides them."""

import collections
import math
from collections.abc import Collection, Sequence

from benchharness.analysis.formatting import format_value, join_with_and
from benchharness.analysis.results.manifest import UNDECIDED
from benchharness.analysis.results.study_results import WorkloadResults
from benchharness.analysis.statistics.verdicts import Comparison

_UNITS = {"final": "", "steps": " steps", "time": " seconds"}


def describe_verdicts(
    workload: WorkloadResults, comparisons: Sequence[Comparison], candidates: Collection[str]
) -> str:
    """The sentence is about the candidates, or else about the algorithm with the most wins."""
    tested = [row for row in comparisons if not row.withheld]
    reasons = list(dict.fromkeys(row.withheld for row in comparisons if row.withheld))
    if not comparisons:
        return f"There is only {workload.entries[0].name}, and nothing to compare it with."
    if not tested:
        return f"No verdict, because {join_with_and(reasons)}."
    wins = collections.Counter(row.verdict for row in tested if row.verdict != UNDECIDED)
    if wins:
        subjects = candidates or [wins.most_common(1)[0][0]]
        clauses = [clause for name in subjects if (clause := _about(name, tested))]
        sentence = f"Judged by {measure_in_words(workload)}, {'; '.join(clauses)}."
    else:
        sentence = f"Undecided: the study shows no difference in {measure_in_words(workload)}."
        sizes = [r.detectable_difference for r in tested if math.isfinite(r.detectable_difference)]
        if sizes:
            ends = dict.fromkeys(map(format_value, (min(sizes), max(sizes))))
            sentence += f" It could have missed one smaller than {' to '.join(ends)}"
            sentence += _UNITS[workload.plan.target.objective]
            sentence += ", depending on the pair." if len(ends) > 1 else "."
    if reasons:
        sentence += f" Some pairs have no verdict, because {join_with_and(reasons)}."
    return sentence


def measure_in_words(workload: WorkloadResults) -> str:
    target = workload.plan.target
    if target.objective == "final":
        return f"final {workload.metric}"
    return f"the {target.objective} to reach a {target.metric} of {target.value:g}"


def _about(name: str, tested: Sequence[Comparison]) -> str:
    rows = [row for row in tested if name in (row.algorithm_a, row.algorithm_b)]
    rivals: dict[str, list[str]] = {"beats": [], "loses to": [], "cannot be told apart from": []}
    for row in rows:
        other = row.algorithm_b if row.algorithm_a == name else row.algorithm_a
        outcome = {name: "beats", other: "loses to"}.get(row.verdict, "cannot be told apart from")
        rivals[outcome].append(other)
    parts = [f"{outcome} {join_with_and(names)}" for outcome, names in rivals.items() if names]
    is_general = all(row.scope == "algorithms" for row in rows)
    subject = name if is_general else f"this configuration of {name}"
    return f"{subject} {', and '.join(parts)}" if parts else ""
