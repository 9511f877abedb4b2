"""A study's plan joined with what its trials have measured so far."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchharness.errors import InputError
from benchharness.plan.manifest import Manifest, Point, Search, Target, WorkloadPlan
from benchharness.results.records import ENDED, FINISHED, Record, read_record

COLUMN_OF = {"steps": "global_step", "time": "train_time"}


class Rank(NamedTuple):
    """What selection minimizes. The final value of the target's metric breaks ties."""

    objective: float
    final_value: float


@dataclasses.dataclass(frozen=True)
class Run:
    """One trial in its role in the study."""

    workload: WorkloadPlan
    algorithm: str
    phase: str
    repeat: int
    point: Point
    seed: int
    record: Record

    @functools.cached_property
    def status(self) -> str:
        """A finished trial whose final target metric is not finite also counts as diverged.

        A tuning trial that fell behind its point's limits is `pruned`, however far it ran.
        """
        if self.pruned_at is not None:
            return "pruned"
        is_finite = math.isfinite(self.record.last(self.workload.target.metric))
        return "diverged" if self.record.status == "done" and not is_finite else self.record.status

    @functools.cached_property
    def pruned_at(self) -> int | None:
        if self.phase != "tune" or not self.point.pruning_limits:
            return None
        return pruned_at(self.workload.target, self.point, self.record.reports)

    def final(self, metric: str) -> float:
        return self.record.last(metric) if self.status == "done" else math.nan

    def to_target(self, unit: str) -> float:
        """Steps or seconds at the first report that meets the target in budget, else infinity."""
        target, reports = self.workload.target, self.record.reports
        if target.value is None or self.status != "done":
            return math.inf
        met = target.sign * (reports[target.metric].to_numpy() - target.value) <= 0
        met &= reports["train_time"].to_numpy() <= (self.workload.max_train_secs or math.inf)
        return float(reports[COLUMN_OF[unit]].iat[met.argmax()]) if met.any() else math.inf

    @functools.cached_property
    def rank(self) -> Rank:
        target = self.workload.target
        final = target.sign * self.final(target.metric) if self.status == "done" else math.inf
        return Rank(
            final if target.objective == "final" else self.to_target(target.objective), final
        )


@dataclasses.dataclass(frozen=True)
class Repeat:
    """One independent search, and the retest of its best point."""

    tuning: list[Run]
    selected: Run | None
    retests: list[Run]
    num_lost: int = 0
    """The retests that never ran, since every trial of the search diverged."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """One algorithm on one workload."""

    search: Search
    repeats: list[Repeat]
    budget: int
    """The trials that each of its searches may use."""
    has_settled: bool
    """Whether the searches were free to go on, and ended because none of them gained any more."""

    @property
    def name(self) -> str:
        return self.search.algorithm

    @property
    def tuning(self) -> list[Run]:
        return [run for repeat in self.repeats for run in repeat.tuning]

    @property
    def retests(self) -> list[Run]:
        return [run for repeat in self.repeats for run in repeat.retests]

    @property
    def runs(self) -> list[Run]:
        return [*self.tuning, *self.retests]

    @property
    def selected(self) -> list[Run]:
        return [repeat.selected for repeat in self.repeats if repeat.selected]

    @property
    def is_tuned(self) -> bool:
        """Whether its search had points to choose from."""
        return bool(self.search.open_repeats) or any(len(r.tuning) > 1 for r in self.repeats)

    @property
    def trials_given(self) -> list[int]:
        """For each repeat. Pruning fits more into a budget, and an open search will use it."""
        return [
            self.budget if number in self.search.open_repeats else min(len(points), self.budget)
            for number, points in enumerate(self.search.repeats)
        ]

    @property
    def num_diverged(self) -> int:
        return sum(run.status == "diverged" for run in self.retests)

    @property
    def failed_searches(self) -> int:
        return sum(bool(repeat.num_lost) for repeat in self.repeats)

    @property
    def num_lost(self) -> int:
        return sum(repeat.num_lost for repeat in self.repeats)

    @property
    def why_unfinished(self) -> str:
        """Empty once all its trials have finished."""
        statuses = [run.status for run in self.runs]
        if count := statuses.count("crashed"):
            return f"{count} of the trials of {self.name} crashed"
        if count := sum(status not in FINISHED for status in statuses):
            return f"{count} of the trials of {self.name} did not finish"
        if self.search.open_repeats:
            return f"the search for {self.name} has rounds left"
        return ""


@dataclasses.dataclass(frozen=True)
class WorkloadResults:
    plan: WorkloadPlan
    entries: list[Entry]
    follow_ups: list[Entry] = dataclasses.field(default_factory=list)
    """One that only retests has the tuning trials of its origin, and may share its retests."""

    @property
    def follow_up_runs(self) -> list[Run]:
        """Each once, and none of those in `runs`."""
        runs = {run.record.path: run for entry in self.follow_ups for run in entry.runs}
        own = {run.record.path for run in self.runs} if runs else set()
        return [run for path, run in runs.items() if path not in own]

    @property
    def runs(self) -> list[Run]:
        return [run for entry in self.entries for run in entry.runs]

    @property
    def family(self) -> str:
        """The study file's workload, of which this may be one scale, budget or varied value."""
        origin = self.plan.cell or self.plan.variation
        return origin.workload if origin else self.plan.name

    @property
    def searched_keys(self) -> list[str]:
        return sorted({key for run in self.runs for key in run.point.hparams})

    @functools.cached_property
    def metric(self) -> str:
        """The verdict's metric: the `test/` twin of a `valid/` target, if that was measured."""
        own = self.plan.target.metric
        held_out = "test/" + own.removeprefix("valid/")
        is_measured = any(held_out in run.record.reports for run in self.runs)
        return held_out if own.startswith("valid/") and is_measured else own


@dataclasses.dataclass(frozen=True)
class Results:
    directory: Path
    manifest: Manifest
    workloads: list[WorkloadResults]
    pilots: list[WorkloadResults] = dataclasses.field(default_factory=list)
    """They only placed the baseline's budgets, and have no retest."""

    @property
    def runs(self) -> Iterator[Run]:
        for workload in (*self.workloads, *self.pilots):
            yield from (*workload.runs, *workload.follow_up_runs)

    @property
    def is_tuned(self) -> bool:
        return any(entry.is_tuned for workload in self.workloads for entry in workload.entries)


def load_results(
    directory: Path, manifest: Manifest, read: Callable[[Path], Record] = read_record
) -> Results:
    def repeat(plan: WorkloadPlan, search: Search, number: int) -> Repeat:
        def run(phase: str, point: Point, seed: int) -> Run:
            record = read(directory / plan.trial_folder(search, point, seed))
            return Run(plan, search.algorithm, phase, number, point, seed, record)

        pairs = zip(search.repeats[number], manifest.tuning_seeds[number], strict=False)
        tuning = [run("pilot" if plan.is_pilot else "tune", point, seed) for point, seed in pairs]
        seeds = () if plan.is_pilot else manifest.retest_seeds[number]
        chosen = dict(enumerate(search.selected)).get(number)
        if number in search.open_repeats or (best := select(tuning, chosen)) is None:
            has_failed = number not in search.open_repeats and all(
                run.status in FINISHED for run in tuning
            )
            return Repeat(tuning, None, [], len(seeds) if has_failed else 0)
        return Repeat(tuning, best, [run("retest", best.point, seed) for seed in seeds])

    def retested(plan: WorkloadPlan, search: Search, number: int, parent: Repeat) -> Repeat:
        assert search.origin
        seeds = manifest.retest_seeds[number]
        if not search.repeats[number]:
            is_lost = number not in search.open_repeats and not search.refusal
            return Repeat(parent.tuning, None, [], len(seeds) * is_lost)
        [point] = search.repeats[number]
        if parent.selected and point.id == parent.selected.point.id:
            return parent
        paths = {seed: directory / plan.trial_folder(search, point, seed) for seed in seeds}
        about = plan, search.algorithm, search.origin.kind, number, point
        runs = [Run(*about, seed, read(path)) for seed, path in paths.items()]
        return Repeat(parent.tuning, None, runs)

    def follow_up(plan: WorkloadPlan, search: Search, entries: list[Entry]) -> Entry:
        if not search.is_retest_only:
            return entry(plan, search)
        parent = next(each for each in entries if each.name == search.algorithm)
        repeats = [retested(plan, search, *pair) for pair in enumerate(parent.repeats)]
        return dataclasses.replace(parent, search=search, repeats=repeats)

    def entry(plan: WorkloadPlan, search: Search) -> Entry:
        repeats = [repeat(plan, search, number) for number in range(len(search.repeats))]
        budget = manifest.trials_of(plan)
        # An ablation stops with its parent, whether or not it still gains.
        has_settled = not (plan.tuned_at or search.origin) and budget < (manifest.max_trials or 0)
        return Entry(search, repeats, budget, has_settled)

    workloads = []
    for plan in manifest.workloads:
        entries = [entry(plan, search) for search in plan.searches]
        follow_ups = [follow_up(plan, search, entries) for search in plan.follow_ups]
        workloads.append(WorkloadResults(plan, entries, follow_ups))
    pilots = [workload for workload in workloads if workload.plan.is_pilot]
    return Results(directory, manifest, [w for w in workloads if not w.plan.is_pilot], pilots)


def check_has_target(target: Target, record: Record) -> None:
    """A callback names its columns only when it runs, so planning cannot find this mistake."""
    if record.status == "done":
        try:
            target.check_is_among(list(record.reports.columns))
        except InputError as error:
            raise InputError(
                f"{record.path}: {error} Correct the study file and run the sweep again: finished "
                "trials are kept."
            ) from None


def select(tuning: Sequence[Run], chosen: int | None = None) -> Run | None:
    """Once every trial has ended, the `chosen` one, or else the best. The first wins a tie."""
    if any(run.status not in ENDED for run in tuning):
        return None
    if chosen is not None and tuning[chosen].status == "done":
        return tuning[chosen]
    return min((run for run in tuning if run.status == "done"), key=lambda r: r.rank, default=None)


def pruned_at(target: Target, point: Point, reports: pd.DataFrame) -> int | None:
    """The first report at which a trial's best value so far was worse than its limit."""
    if target.metric not in reports:
        return None
    steps = reports["global_step"].to_numpy()
    best = np.fmin.accumulate(target.sign * reports[target.metric].to_numpy(float))
    for step, limit in point.pruning_limits:
        row = int(steps.searchsorted(step))
        if row == len(steps) or steps[row] >= point.num_train_steps:
            break
        if best[row] > target.sign * limit:
            return int(steps[row])
    return None


def median_to_target(runs: Sequence[Run], unit: str, num_lost: int = 0) -> float:
    """A miss or a lost run is infinite. NaN without a target value, or before any has finished."""
    times = [run.to_target(unit) for run in runs if run.status in FINISHED]
    has_target = times and runs[0].workload.target.value is not None
    return float(np.median(times + [math.inf] * num_lost)) if has_target else math.nan
