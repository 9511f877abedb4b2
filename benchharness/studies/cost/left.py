"""The trials that a study has still to run, with those that its plan does not have yet."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from benchharness.plan.manifest import GRID_FACTOR, Manifest, Search, WorkloadPlan
from benchharness.results.records import FINISHED
from benchharness.results.study_results import Entry, Results, Run
from benchharness.studies.search.lengths import local_trials

ASSUMED_SPEEDUP = 1.7
"""For `baseline_budgets: auto`. It needs two budgets, and costs between a tie and a lead of 3."""


class Left(NamedTuple):
    workload: WorkloadPlan
    entry: Entry
    stage: Literal["tuning", "pilot", "retest"]
    num_trials: int
    budget: int = 0
    """The steps of a further budget of the baseline that is expected. Else 0."""


def trials_left(results: Results, may_add_budgets: bool) -> Iterator[Left]:
    manifest, seen = results.manifest, set[Path]()

    def unfinished(runs: list[Run]) -> int:
        paths = {run.record.path for run in runs if run.status not in FINISHED} - seen
        seen.update(paths)
        return len(paths)

    for workload in (*results.workloads, *results.pilots):
        plan = workload.plan
        for entry in (*workload.entries, *workload.follow_ups):
            tuning = unfinished(entry.tuning) + _unplanned_tuning(manifest, plan, entry.search)
            retests = unfinished(entry.retests) + _unplanned_retests(manifest, plan, entry)
            found = [Left(plan, entry, "pilot" if plan.is_pilot else "tuning", tuning)]
            found += [Left(plan, entry, "retest", retests)]
            is_baseline = entry.name == manifest.baseline and not entry.search.origin
            if may_add_budgets and is_baseline and has_budgets_to_come(manifest, plan):
                found += _further_budgets(manifest, plan, entry)
            yield from (left for left in found if left.num_trials)


def has_budgets_to_come(manifest: Manifest, workload: WorkloadPlan) -> bool:
    """Whether it is the longest of its scale, and the baseline has yet to be tuned beyond it."""
    if not ((cell := workload.cell) and cell.has_automatic_budgets):
        return False
    others = (each.cell for each in manifest.workloads if each.cell and not each.is_pilot)
    alike = [each for each in others if (each.workload, each.scale) == (cell.workload, cell.scale)]
    return cell == alike[-1] and not cell.is_automatic


def _unplanned_tuning(manifest: Manifest, workload: WorkloadPlan, search: Search) -> int:
    if search.is_retest_only:
        return 0
    most = manifest.trials_of(workload)
    if not (workload.tuned_at or workload.is_pilot):
        most = _at_most(most, search)
    return sum(max(most - len(search.repeats[repeat]), 0) for repeat in search.open_repeats)


def _unplanned_retests(manifest: Manifest, workload: WorkloadPlan, entry: Entry) -> int:
    search, origin = entry.search, entry.search.origin
    is_its_origins = origin and (origin.kind, origin.amount) in (
        ("sensitivity", 1),
        ("tuning_curve", entry.budget),
    )
    if workload.is_pilot or search.refusal or is_its_origins:
        return 0
    waiting = sum(not (repeat.retests or repeat.num_lost) for repeat in entry.repeats)
    return waiting * len(manifest.retest_seeds[0])


def _further_budgets(manifest: Manifest, workload: WorkloadPlan, entry: Entry) -> Iterator[Left]:
    assert workload.cell and workload.cell.budget
    steps = workload.cell.budget
    repeats, seeds = len(manifest.retest_seeds), len(manifest.retest_seeds[0])
    reach = math.log(ASSUMED_SPEEDUP, GRID_FACTOR)
    yield Left(workload, entry, "pilot", repeats, 2 * steps)
    for factor in (GRID_FACTOR**k for k in (math.floor(reach), math.ceil(reach))):
        count = _at_most(local_trials(manifest.budget, factor), entry.search)
        yield Left(workload, entry, "tuning", repeats * count, round(factor * steps))
        yield Left(workload, entry, "retest", repeats * seeds, round(factor * steps))


def _at_most(count: int, search: Search) -> int:
    return count if search.first_space else min(count, len(search.listed))
