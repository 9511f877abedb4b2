"""What a study will cost, in all its rounds: counted from its plan, and timed on a few steps."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchharness.errors import InputError
from benchharness.plan.manifest import GRID_FACTOR, Point, Search, WorkloadPlan, folder_name
from benchharness.results.records import FINISHED
from benchharness.studies.cost.pace import Pace, is_command, pace_of
from benchharness.studies.executors.jobs import Job, Plan
from benchharness.studies.executors.protocol import Executor
from benchharness.studies.planning.family import local_trials
from benchharness.studies.reuse import Library

ASSUMED_SPEEDUP = 1.7
"""For `baseline_budgets: auto`. It needs two budgets, and costs between a tie and a lead of 3."""
_SECONDS_TO_PLAN, _SECONDS_TO_REPORT = 0.03, 5.0
"""For each trial, and once. Neither depends on the workload."""


@dataclasses.dataclass(frozen=True)
class Item:
    """Trials of one algorithm and length. `model` is like them, and has their pace."""

    stage: str
    count: int
    num_steps: int
    model: Job


@dataclasses.dataclass(frozen=True)
class Cost:
    items: list[Item]
    seconds: float
    """On one worker. NaN if the steps could not be timed here."""
    num_bytes: float
    assumptions: list[str]

    @property
    def num_steps(self) -> int:
        return sum(item.count * item.num_steps for item in self.items)


def cost_of(plan: Plan, library: Library, executor: Executor) -> Cost:
    """Of the trials that are still to run."""
    items = [item for item in _items(plan, library) if item.count > 0]
    paces: dict[tuple[str, ...], Pace] = {}
    seconds, num_bytes = _SECONDS_TO_REPORT, 0.0
    for item in sorted(items, key=lambda item: item.num_steps):
        job = item.model
        cell, variation = job.engine.workload.cell, job.engine.workload.variation
        where = (cell.workload, cell.scale) if cell else (job.workload, str(variation))
        is_apart = item.stage == "retest" and not is_command(job)  # It runs outside a pack.
        if (key := (*where, job.algorithm, str(is_apart))) not in paces:
            paces[key] = pace_of(job, executor)
            seconds += paces[key].start_up
        pace, frequency = paces[key], job.spec.options.get("eval_frequency") or item.num_steps
        reports = math.ceil(item.num_steps / frequency) if item.num_steps else 1
        each = pace.per_trial + reports * pace.per_report + item.num_steps * pace.per_step
        seconds += item.count * (each + _SECONDS_TO_PLAN)
        num_bytes += item.count * pace.num_bytes
    # If all crash, the cause may be that these trials are so short.
    working = {key[:2] for key, pace in paces.items() if not pace.crash}
    for (name, scale, algorithm, _), pace in paces.items():
        if pace.crash and (name, scale) in working:
            raise InputError(f"{algorithm} crashed in its first steps:\n{pace.crash}")
    return Cost(items, seconds, num_bytes, list(_assumptions(plan)))


def _items(plan: Plan, library: Library) -> Iterator[Item]:
    manifest, jobs = plan.manifest, [*plan.jobs("tune"), *plan.jobs("retest")]
    repeats, seeds = len(manifest.retest_seeds), len(manifest.retest_seeds[0])
    for workload in manifest.workloads:
        for search in workload.searches:
            own = [
                j for j in jobs if (j.workload, j.algorithm) == (workload.name, search.algorithm)
            ]
            found = [job for job in own if library.find(job)]
            done = [job for job in own if job.status() in FINISHED]
            tuning, retest = (
                _model(plan, workload, search, stage) for stage in ("tuning", "retest")
            )
            if not (found and len(found) + len(done) == len(own)):  # Else the rest is there too.
                count = _tuning_trials(plan, workload, search)
                left = count - len(done), count + repeats * seeds - max(len(done), count)
                stage = "pilot" if workload.is_pilot else "tuning"
                yield Item(stage, left[0], tuning.spec.num_steps, tuning)
                if not workload.is_pilot:
                    yield Item("retest", left[1], retest.spec.num_steps, retest)
            if search.algorithm == manifest.baseline and _has_budgets_to_come(plan, workload):
                steps, reach = tuning.spec.num_steps, math.log(ASSUMED_SPEEDUP, GRID_FACTOR)
                if not _was_run_beside(found, library, workload, 2 * steps, is_pilot=True):
                    yield Item("pilot", repeats, 2 * steps, tuning)
                for factor in (GRID_FACTOR**k for k in (math.floor(reach), math.ceil(reach))):
                    if _was_run_beside(found, library, workload, round(factor * steps), False):
                        continue
                    count = int(min(local_trials(manifest.budget, factor), _size(search)))
                    yield Item("tuning", repeats * count, round(factor * steps), tuning)
                    yield Item("retest", repeats * seeds, round(factor * steps), retest)


def _was_run_beside(
    found: Sequence[Job], library: Library, workload: WorkloadPlan, budget: int, is_pilot: bool
) -> bool:
    """Whether a study that has the jobs `found` also went on to this budget of the baseline."""
    assert workload.cell
    folder = folder_name(dataclasses.replace(workload.cell, budget=budget, is_pilot=is_pilot).name)
    return any((p.parents[2] / folder).is_dir() for job in found[:1] for p in library.all_of(job))


def _tuning_trials(plan: Plan, workload: WorkloadPlan, search: Search) -> int:
    most = plan.manifest.trials_of(workload)
    is_taken_over = workload.tuned_at or workload.is_pilot
    return sum(
        int(most if is_taken_over else min(most, _size(search)))
        if repeat in search.open_repeats
        else len(points)
        for repeat, points in enumerate(search.repeats)
    )


def _size(search: Search) -> float:
    return math.inf if search.first_space else len(search.listed)


def _has_budgets_to_come(plan: Plan, workload: WorkloadPlan) -> bool:
    """Whether it is the longest of its scale, and the baseline has yet to be tuned beyond it."""
    if not ((cell := workload.cell) and cell.has_automatic_budgets and plan.awaits_retests):
        return False
    others = (each.cell for each in plan.manifest.workloads if each.cell and not each.is_pilot)
    alike = [each for each in others if (each.workload, each.scale) == (cell.workload, cell.scale)]
    return cell == alike[-1] and not cell.is_automatic


def _model(plan: Plan, workload: WorkloadPlan, search: Search, stage: str) -> Job:
    spec = next(iter(plan.specs[workload.name, search.algorithm].values()))
    spec = dataclasses.replace(spec, packing=None) if stage == "retest" else spec
    point = Point(id=spec.id, hparams={}, num_train_steps=spec.num_steps, examples_per_step=1)
    skips = stage == "tuning" and not plan.keeps_all_checkpoints
    return Job(plan.engines[workload.name], search.algorithm, Path(), point, spec, skips)


def _assumptions(plan: Plan) -> Iterator[str]:
    manifest = plan.manifest
    if any(_has_budgets_to_come(plan, workload) for workload in manifest.workloads):
        yield (
            f"This assumes a speed-up near {ASSUMED_SPEEDUP}. A larger one needs longer runs of "
            f"{manifest.baseline}."
        )
    if plan.has_rounds_left and (most := manifest.max_trials or 0) > manifest.budget:
        yield (
            f"Searches that still gain go on to {most:,} trials, and tuning then "
            f"costs up to {most / manifest.budget:.1f} times as much."
        )
    if manifest.precision and len(manifest.retest_seeds) == manifest.first_repeats:
        yield f"This is for the first {manifest.first_repeats} repeats. `precision` may add more."
