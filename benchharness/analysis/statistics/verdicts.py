"""Decides the verdicts: which of two algorithms is better on a workload, from their retests."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from benchharness.analysis.statistics import equivalence, inference, sample_size
from benchharness.analysis.statistics.edges import open_edges
from benchharness.analysis.statistics.pairing import Pair, objective_sign
from benchharness.analysis.statistics.ranking import ranked
from benchharness.analysis.statistics.search_progress import halfway_and_final
from benchharness.analysis.statistics.withholding import why_incomparable
from benchharness.plan.manifest import UNDECIDED
from benchharness.results.formatting import format_value, join_with_and
from benchharness.results.study_results import Entry, WorkloadResults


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
    margin: float = math.nan
    equivalent: bool = False
    fragile: bool = False
    why_fragile: str = ""
    more_seeds: float = math.nan
    more_repeats: float = math.nan

    def rival_of(self, name: str) -> str:
        return self.algorithm_b if name == self.algorithm_a else self.algorithm_a

    def starting_with(self, name: str) -> "Comparison":
        """The same comparison, with `name` as a."""
        if name == self.algorithm_a:
            return self
        return dataclasses.replace(
            self,
            algorithm_a=self.algorithm_b,
            algorithm_b=self.algorithm_a,
            difference=0 - self.difference,
            ci_low=0 - self.ci_high,
            ci_high=0 - self.ci_low,
        )


def compare(workload: WorkloadResults, candidates: Collection[str] = ()) -> list[Comparison]:
    """Tests every pair of algorithms, or with `candidates` every pair that has one of them."""
    pairs = [
        Pair(workload, a, b) if not candidates or a.name in candidates else Pair(workload, b, a)
        for a, b in itertools.combinations(workload.entries, 2)
        if not candidates or a.name in candidates or b.name in candidates
    ]
    return judge(pairs)


def judge(pairs: Sequence[Pair]) -> list[Comparison]:
    """Tests the pairs as one family.

    The algorithm that is ahead wins if its Holm-adjusted p-value is below `inference.ALPHA`, its
    lead is beyond the margin, and it ranks higher. Otherwise the verdict is `undecided`.
    """
    workloads = {id(pair.workload): pair.workload for pair in pairs}
    orders = {key: [entry.name for entry in ranked(own)] for key, own in workloads.items()}
    tested = [_test(pair, orders[id(pair.workload)]) for pair in pairs]
    adjusted = inference.holm([row.unadjusted_p_value for row in tested])
    edges: dict[int, list[str]] = {}
    rows = []
    for pair, row, p in zip(pairs, tested, adjusted, strict=True):
        row = dataclasses.replace(row, p_value=p)
        if p < inference.ALPHA and row.verdict != UNDECIDED:
            loser = pair.b if row.verdict == pair.a.name else pair.a
            if id(loser) not in edges:
                edges[id(loser)] = [edge.key for edge in open_edges(loser)]
            why = _why_fragile(pair, row, loser, edges[id(loser)])
            rows.append(dataclasses.replace(row, fragile=bool(why), why_fragile=why))
        else:
            rows.append(_undecided(pair, row, inference.ALPHA / len(pairs)))
    return rows


def measure_of(workload: WorkloadResults) -> str:
    objective = workload.plan.target.objective
    return workload.metric if objective == "final" else f"{objective}_to_target"


def scope_of(entries: Sequence[Entry]) -> str:
    """What a result is about. Only repeated searches show how much of it is luck in tuning."""
    is_general = all(e.is_tuned and len(e.repeats) >= inference.MIN_REPEATS for e in entries)
    return "algorithms" if is_general else "configurations"


def _test(pair: Pair, order: list[str]) -> Comparison:
    """A paired t-test. `verdict` is whichever is clearly ahead, and comes first in `order`."""
    workload, a, b = pair.workload, pair.a, pair.b
    row = Comparison(
        workload=workload.plan.name,
        algorithm_a=a.name,
        algorithm_b=b.name,
        measure=measure_of(workload),
    )
    if reason := why_incomparable(workload, (a, b)):
        return dataclasses.replace(row, withheld=reason)
    if not (a.retests or b.retests) or not np.isfinite(pair.measured).any():
        return dataclasses.replace(row, withheld=f"{a.name} and {b.name} always diverged")
    mean, low, high = inference.mean_interval(pair.differences, inference.ALPHA / pair.caution)
    row = dataclasses.replace(row, budget=pair.budget, scope=scope_of((a, b)))
    if np.isfinite(pair.measured).any(axis=(1, 2)).all():  # Else its size would be made up.
        row = dataclasses.replace(row, difference=mean, ci_low=low, ci_high=high)
    if len(pair.differences) < 2:
        return dataclasses.replace(row, withheld="a test needs num_seeds of 2 or more")
    ahead, behind = (a, b) if objective_sign(workload) * mean < 0 else (b, a)
    is_clear = abs(mean) > pair.margin and order.index(ahead.name) < order.index(behind.name)
    return dataclasses.replace(
        row,
        verdict=ahead.name if is_clear else UNDECIDED,
        test="paired_t",
        unadjusted_p_value=min(pair.caution * inference.t_test(pair.differences), 1.0),
        margin=pair.margin,
    )


def _undecided(pair: Pair, row: Comparison, strictest_alpha: float) -> Comparison:
    """Adds whether the pair is equivalent, and if not, what it would take to decide it."""
    has_leader, repeats = row.verdict != UNDECIDED, len(pair.a.repeats)
    row = dataclasses.replace(row, verdict=UNDECIDED)
    if row.withheld:
        return row
    strictest_alpha /= pair.caution
    detectable = inference.detectable_difference(pair.differences, strictest_alpha)
    row = dataclasses.replace(row, detectable_difference=detectable)
    if equivalence.is_equivalent(pair):
        return dataclasses.replace(row, equivalent=True)
    if has_leader:
        size = sample_size.for_a_winner(pair.differences, row.margin, strictest_alpha)
    elif pair.missed.any() or abs(row.difference) > row.margin:  # No number of seeds would help.
        return row
    else:
        size = sample_size.for_equivalence(*equivalence.cautious_estimates(pair), row.margin)
    more = size - len(pair.differences)
    if repeats >= inference.MIN_REPEATS:
        return dataclasses.replace(row, more_repeats=float(max(more, 1)))
    return dataclasses.replace(row, more_seeds=float(max(np.ceil(more / repeats), 1)))


def _why_fragile(pair: Pair, row: Comparison, loser: Entry, edges: list[str]) -> str:
    """Why more tuning of the loser might overturn the verdict. Empty without such a sign."""
    reasons = []
    if edges:
        reasons.append(f"had its best {join_with_and(edges)} at the edge of those tried")
    # Three rates have no second half, and a settled search went on until it gained no more.
    if pair.workload.plan.tuned_at or loser.has_settled or not loser.is_tuned:
        return f"{loser.name} {reasons[0]}" if reasons else ""
    gap = objective_sign(pair.workload) * (row.difference if loser is pair.a else -row.difference)
    halfway, final = halfway_and_final(loser, math.inf if math.isnan(row.budget) else row.budget)
    if loser.failed_searches:
        reasons.append(f"had no usable trial in {loser.failed_searches} of its searches")
    elif math.isinf(halfway):
        reasons.append("had no usable trial in the first half of its search")
    elif halfway - final > gap / 2 > 0:
        reasons.append(f"gained {format_value(halfway - final)} in the second half of its search")
    return f"{loser.name} {', and '.join(reasons)}" if reasons else ""
