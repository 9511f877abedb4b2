"""What a study will cost, in all its rounds: counted from its plan, and timed on a few steps."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchharness.errors import InputError
from benchharness.plan.manifest import Point, Search, WorkloadPlan, folder_name
from benchharness.results.records import FINISHED
from benchharness.results.study_results import load_results
from benchharness.studies.cost.left import ASSUMED_SPEEDUP, has_budgets_to_come, trials_left
from benchharness.studies.cost.pace import Pace, is_command, pace_of
from benchharness.studies.executors.jobs import Job, Plan
from benchharness.studies.executors.protocol import Executor
from benchharness.studies.reuse import Library

_SECONDS_TO_PLAN, _SECONDS_TO_REPORT = 0.03, 5.0
"""For each trial, and once. Neither depends on the workload."""


@dataclasses.dataclass(frozen=True)
class Item:
    """Trials of one algorithm and length. `model` is like them, and has their pace."""

    stage: str
    count: int
    num_steps: int
    model: Job
    is_retest: bool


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
    items = list(_items(plan, library))
    paces: dict[tuple[str, ...], Pace] = {}
    seconds, num_bytes = _SECONDS_TO_REPORT, 0.0
    for item in sorted(items, key=lambda item: item.num_steps):
        job = item.model
        cell, variation = job.engine.workload.cell, job.engine.workload.variation
        where = (cell.workload, cell.scale) if cell else (job.workload, str(variation))
        is_apart = item.is_retest and not is_command(job)  # It runs outside a pack.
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
    jobs = {job.path: job for phase in ("tune", "retest") for job in plan.jobs(phase)}
    results = load_results(plan.directory, plan.manifest, plan.read)
    for left in trials_left(results, plan.awaits_retests):
        workload, search = left.workload, left.entry.search
        own = [jobs[run.record.path] for run in left.entry.runs if run.status not in FINISHED]
        found = [job for job in own if library.find(job)]
        if left.budget:
            if _was_run_beside(found, library, workload, left.budget, left.stage == "pilot"):
                continue
        elif found and len(found) == len(own) and not search.is_retest_only:
            continue  # The rest is there too.
        model = _model(plan, workload, search, left.stage)
        stage = search.origin.kind.replace("_", " ") if search.origin else left.stage
        yield Item(
            stage,
            left.num_trials,
            left.budget or model.spec.num_steps,
            model,
            left.stage == "retest",
        )


def _was_run_beside(
    found: Sequence[Job], library: Library, workload: WorkloadPlan, budget: int, is_pilot: bool
) -> bool:
    """Whether a study that has the jobs `found` also went on to this budget of the baseline."""
    assert workload.cell
    folder = folder_name(dataclasses.replace(workload.cell, budget=budget, is_pilot=is_pilot).name)
    return any((p.parents[2] / folder).is_dir() for job in found[:1] for p in library.all_of(job))


def _model(plan: Plan, workload: WorkloadPlan, search: Search, stage: str) -> Job:
    spec = next(iter(plan.specs[workload.name, search.algorithm].values()))
    spec = dataclasses.replace(spec, packing=None) if stage == "retest" else spec
    point = Point(id=spec.id, hparams={}, num_train_steps=spec.num_steps, examples_per_step=1)
    skips = bool(stage != "retest" or search.origin) and not plan.keeps_all_checkpoints
    return Job(plan.engines[workload.name], search.algorithm, Path(), point, spec, skips)


def _assumptions(plan: Plan) -> Iterator[str]:
    manifest = plan.manifest
    if plan.awaits_retests and any(has_budgets_to_come(manifest, w) for w in manifest.workloads):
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
