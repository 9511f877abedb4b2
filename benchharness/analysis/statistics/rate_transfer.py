"""The learning rate selected at each value of a `vary`, and how finely the search placed it."""

import collections
import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from benchharness.analysis.statistics.edges import as_number
from benchharness.plan.dimension import is_rate
from benchharness.plan.spaces import RATE
from benchharness.results.formatting import format_value
from benchharness.results.records import FINISHED
from benchharness.results.study_results import Entry, Results, Run, WorkloadResults

_FINE = 2
"""The factor between the selected rate's two neighbours up to which a search counts as fine."""


@dataclasses.dataclass(frozen=True)
class SelectedRate:
    """The rate and the nearest ones tried on each side, or NaN. Medians over repeats."""

    rate: float
    below: float
    above: float


def families(results: Results) -> dict[tuple[str, str], list[WorkloadResults]]:
    """The workloads that each `vary` made, by the original's name and the varied key."""
    found = collections.defaultdict(list)
    for workload in results.workloads:
        if (variation := workload.plan.variation) and not workload.plan.is_baseline_only:
            found[variation.workload, variation.key].append(workload)
    return found


def searches_rate(entry: Entry) -> bool:
    return any(is_rate(key) for run in entry.tuning for key in run.point.hparams)


def rate_of(run: Run) -> float:
    searched = (value for key, value in run.point.hparams.items() if is_rate(key))
    return as_number(next(searched, run.record.hparams.get(RATE)))


def selected_rate(entry: Entry) -> SelectedRate:
    found = []
    for repeat in entry.repeats:
        if repeat.selected:
            best = rate_of(repeat.selected)
            tried = [rate_of(run) for run in repeat.tuning if run.status in FINISHED]
            below = max((rate for rate in tried if rate < best), default=-math.inf)
            above = min((rate for rate in tried if rate > best), default=math.inf)
            found.append((best, below, above))
    medians = np.median(found, axis=0).tolist() if found else [math.nan] * 3
    return SelectedRate(*(value if math.isfinite(value) else math.nan for value in medians))


def about_resolution(key: str, family: list[WorkloadResults]) -> Iterator[str]:
    """Every value tries the same points, so a coarse search selects the same rate for all."""
    for entries in zip(*(workload.entries for workload in family), strict=True):
        first, *others = map(selected_rate, entries)
        is_same = others and all(other.rate == first.rate for other in others)
        # A search in rounds tries other rates at each value.
        below = float(np.fmax.reduce([each.below for each in (first, *others)]))
        above = float(np.fmin.reduce([each.above for each in (first, *others)]))
        nearest = [format_value(rate) for rate in (below, above) if not math.isnan(rate)]
        if is_same and nearest and not above <= _FINE * below:
            yield (
                f"{entries[0].name} selected the rate {format_value(first.rate)} at every {key}, "
                f"but tried none nearer to it than {' and '.join(nearest)}. That is too coarse to "
                "show that the best rate stays the same."
            )
