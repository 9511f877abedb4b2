"""Judges a study's follow-ups: ablations, sensitivity and the tuning curve."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from benchharness.analysis.statistics import inference
from benchharness.analysis.statistics.pairing import Pair
from benchharness.analysis.statistics.verdicts import Comparison, judge
from benchharness.analysis.statistics.withholding import why_unjudged
from benchharness.plan.manifest import Origin
from benchharness.results.study_results import Entry, Results, WorkloadResults


class Ablation(NamedTuple):
    origin: Origin
    row: Comparison
    """The variant is a, and its parent b."""
    is_idle: bool
    """Whether every retest ended exactly as its parent's, as when nothing reads the hparam."""
    num_failed: int
    """The retests of the two that diverged or missed the target."""


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A retest's mean. A final value leaves out diverged runs, and a miss counts as the budget."""

    mean: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan
    num_diverged: int = 0
    num_missed: int = 0
    """The runs that did not diverge, but never reached a target that is the objective."""
    withheld: str = ""


def of_kind(workload: WorkloadResults, kind: str) -> Iterator[tuple[Origin, Entry]]:
    for entry in workload.follow_ups:
        if entry.search.origin and entry.search.origin.kind == kind:
            yield entry.search.origin, entry


def ablations_of(results: Results) -> list[Ablation]:
    """Each against its parent. All those of the study are one family for the correction."""
    origins, pairs = [], []
    for workload in results.workloads:
        for origin, variant in of_kind(workload, "ablation"):
            parent = next(entry for entry in workload.entries if entry.name == origin.algorithm)
            origins.append(origin)
            pairs.append(_pair(workload, variant, parent))
    return [
        Ablation(origin, row, _is_idle(pair), 0 if row.withheld else int(pair.missed.sum()))
        for origin, row, pair in zip(origins, judge(pairs), pairs, strict=True)
    ]


def estimate_of(workload: WorkloadResults, entry: Entry) -> Estimate:
    if reason := entry.search.refusal or why_unjudged(entry):
        return Estimate(withheld=reason)
    diverged = entry.num_diverged + entry.num_lost
    if not any(run.status == "done" for run in entry.retests):
        return Estimate(num_diverged=diverged)
    values = inference.independent_values(Pair(workload, entry, entry).measured[0].tolist())
    done = (run for run in entry.retests if run.status == "done")
    missed = sum(math.isinf(run.rank.objective) for run in done)
    return Estimate(*inference.mean_interval(values), diverged, missed)


def with_less_tuning(workload: WorkloadResults, reference: str) -> list[tuple[int, Comparison]]:
    """Each rival, as a, against `reference` after as many trials. They are one family."""
    entries = {(o.algorithm, int(o.amount)): own for o, own in of_kind(workload, "tuning_curve")}
    keys = [key for key in entries if key[0] != reference and (reference, key[1]) in entries]
    pairs = [_pair(workload, entries[key], entries[reference, key[1]]) for key in keys]
    return [(count, row) for (_, count), row in zip(keys, judge(pairs), strict=True)]


def _is_idle(pair: Pair) -> bool:
    a, b = ([run.rank for run in entry.retests] for entry in (pair.a, pair.b))
    is_done = all(run.status == "done" for run in (*pair.a.retests, *pair.b.retests))
    return bool(a) and is_done and a == b and pair.has_same_losses()


def _pair(workload: WorkloadResults, a: Entry, b: Entry) -> Pair:
    return Pair(WorkloadResults(workload.plan, [a, b]), a, b)
