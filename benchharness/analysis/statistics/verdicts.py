"""Decides the verdicts: which of two algorithms is better on a workload, from their retests."""

import dataclasses
import itertools
import math
from collections.abc import Collection

import numpy as np

from benchharness.analysis.formatting import format_value, join_with_and
from benchharness.analysis.results.manifest import UNDECIDED
from benchharness.analysis.results.study_results import Entry, WorkloadResults
from benchharness.analysis.statistics import equivalence, inference, sample_size
from benchharness.analysis.statistics.edges import edges_of
from benchharness.analysis.statistics.pairing import Pair, objective_sign
from benchharness.analysis.statistics.search_progress import halfway_and_final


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
    """Tests every pair of algorithms, or with `candidates` every pair that has one of them.

    The algorithm that is ahead wins if its Holm-adjusted p-value is below `inference.ALPHA`, and
    its lead is beyond the margin. Otherwise the verdict is `undecided`.
    """
    pairs = [
        Pair(workload, a, b) if not candidates or a.name in candidates else Pair(workload, b, a)
        for a, b in itertools.combinations(workload.entries, 2)
        if not candidates or a.name in candidates or b.name in candidates
    ]
    tested = [_test(pair) for pair in pairs]
    adjusted = inference.holm([row.unadjusted_p_value for row in tested])
    edges: dict[str, list[str]] = {}
    rows = []
    for pair, row, p in zip(pairs, tested, adjusted, strict=True):
        row = dataclasses.replace(row, p_value=p)
        if p < inference.ALPHA and row.verdict != UNDECIDED:
            loser = pair.b if row.verdict == pair.a.name else pair.a
            if loser.name not in edges:
                edges[loser.name] = [edge.key for edge in edges_of(loser)]
            why = _why_fragile(pair, row, loser, edges[loser.name])
            rows.append(dataclasses.replace(row, fragile=bool(why), why_fragile=why))
        else:
            rows.append(_undecided(pair, row, inference.ALPHA / len(pairs)))
    return rows


def measure_of(workload: WorkloadResults) -> str:
    objective = workload.plan.target.objective
    return workload.metric if objective == "final" else f"{objective}_to_target"


def _test(pair: Pair) -> Comparison:
    """A paired t-test, or a sign test if runs diverged. `verdict` is whichever is clearly ahead."""
    workload, a, b = pair.workload, pair.a, pair.b
    row = Comparison(
        workload=workload.plan.name,
        algorithm_a=a.name,
        algorithm_b=b.name,
        measure=measure_of(workload),
    )
    if why_withheld := a.why_withheld or b.why_withheld:
        return dataclasses.replace(row, withheld=why_withheld)
    mean, low, high = inference.mean_interval(pair.differences)
    row = dataclasses.replace(row, difference=mean, ci_low=low, ci_high=high, budget=pair.budget)
    margin = equivalence.margin_of(pair)
    if not np.isfinite(pair.values).all():
        signs = _signs(pair, margin)
        return dataclasses.replace(
            row,
            verdict=a.name if signs.sum() < 0 else b.name,
            test="sign",
            scope="configurations",
            unadjusted_p_value=inference.sign_test(signs),
            margin=margin,
        )
    if len(pair.differences) < 2:
        return dataclasses.replace(row, withheld="a test needs num_seeds of 2 or more")
    ahead = a if objective_sign(workload) * mean < 0 else b
    return dataclasses.replace(
        row,
        verdict=ahead.name if abs(mean) > margin else UNDECIDED,
        test="paired_t",
        scope="algorithms" if len(a.repeats) >= inference.MIN_REPEATS else "configurations",
        unadjusted_p_value=inference.t_test(pair.differences),
        margin=margin,
    )


def _signs(pair: Pair, margin: float) -> np.ndarray:
    """1 where a is worse by more than the margin, and -1 where b is. Divergence is the worst.

    There is one for each seed, since a sign test on a few repeats cannot reach p < 0.05.
    """
    values = objective_sign(pair.workload) * pair.values.reshape(2, -1)
    one, other = np.where(np.isfinite(values), values, np.inf)
    return (one > other + margin).astype(int) - (other > one + margin)


def _undecided(pair: Pair, row: Comparison, strictest_alpha: float) -> Comparison:
    """Adds whether the pair is equivalent, and if not, what it would take to decide it."""
    row, repeats = dataclasses.replace(row, verdict=UNDECIDED), len(pair.a.repeats)
    if row.withheld:
        return row
    if row.test == "sign":
        signs = _signs(pair, row.margin)
        more = sample_size.for_a_sign_test(signs, strictest_alpha) - len(signs)
    else:
        detectable = inference.detectable_difference(pair.differences, strictest_alpha)
        row = dataclasses.replace(row, detectable_difference=detectable)
        if equivalence.is_equivalent(pair, row.margin):
            return dataclasses.replace(row, equivalent=True)
        if abs(row.difference) > row.margin:
            size = sample_size.for_a_winner(pair.differences, row.margin, strictest_alpha)
        elif pair.missed.any():  # No number of seeds would show equivalence.
            return row
        else:
            size = sample_size.for_equivalence(*equivalence.cautious_estimates(pair), row.margin)
        more = size - len(pair.differences)
    if row.scope == "algorithms":
        return dataclasses.replace(row, more_repeats=float(max(more, 1)))
    return dataclasses.replace(row, more_seeds=float(max(np.ceil(more / repeats), 1)))


def _why_fragile(pair: Pair, row: Comparison, loser: Entry, edges: list[str]) -> str:
    """Why more tuning of the loser might overturn the verdict. Empty without such a sign."""
    reasons = []
    if edges:
        reasons.append(f"had its best {join_with_and(edges)} at the edge of those tried")
    if pair.workload.plan.tuned_at:  # Three rates have no second half.
        return f"{loser.name} {reasons[0]}" if reasons else ""
    gap = objective_sign(pair.workload) * (row.difference if loser is pair.a else -row.difference)
    halfway, final = halfway_and_final(loser, math.inf if math.isnan(row.budget) else row.budget)
    if math.isinf(halfway):
        reasons.append("had no usable trial in the first half of its search")
    elif halfway - final > gap / 2 > 0:
        reasons.append(f"gained {format_value(halfway - final)} in the second half of its search")
    return f"{loser.name} {', and '.join(reasons)}" if reasons else ""
