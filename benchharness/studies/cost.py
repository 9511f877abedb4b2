"""What a study will cost, in all its rounds: counted from its plan, and timed on a few steps."""

import dataclasses
import math
import os
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchharness.engines.table import engine_named
from benchharness.errors import InputError
from benchharness.plan.identity import TrialSpec
from benchharness.plan.manifest import GRID_FACTOR, Point, Search, WorkloadPlan, folder_name
from benchharness.results.records import CRASH_FILE, FINISHED, read_record
from benchharness.studies.executors.host import Host
from benchharness.studies.executors.jobs import Job, Plan
from benchharness.studies.executors.protocol import Executor
from benchharness.studies.reuse import Library
from benchharness.studies.search.family import local_trials

ASSUMED_SPEEDUP = 1.7
"""For `baseline_budgets: auto`. It needs two budgets, and costs between a tie and a lead of 3."""
_FEW_STEPS, _SECONDS_TO_TIME, _LANES_TO_TIME = 8, 0.5, 4
_MORE_STEPS = 64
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
class Pace:
    start_up: float
    per_trial: float
    per_report: float
    per_step: float
    num_bytes: float
    crash: str = ""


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
        is_apart = item.stage == "retest" and not _is_command(job)  # It runs outside a pack.
        if (key := (*where, job.algorithm, str(is_apart))) not in paces:
            paces[key] = _pace(job, executor)
            seconds += paces[key].start_up
        pace, frequency = paces[key], job.spec.options.get("eval_frequency") or item.num_steps
        reports = math.ceil(item.num_steps / frequency) if item.num_steps else 1
        each = pace.per_trial + reports * pace.per_report + item.num_steps * pace.per_step
        seconds += item.count * (each + _SECONDS_TO_PLAN)
        num_bytes += item.count * pace.num_bytes
    # If all crash, the cause may be that these trials are so short.
    crashed = [(key, pace.crash) for key, pace in paces.items() if pace.crash]
    for (*where, algorithm, _), crash in crashed:
        if any(list(key[:2]) == where and not pace.crash for key, pace in paces.items()):
            raise InputError(f"{algorithm} crashed in its first steps:\n{crash}")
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


def _pace(model: Job, executor: Executor) -> Pace:
    """A first short trial compiles. A second is as long as can be timed in a moment."""
    first = executor.call(_timed, model, min(_FEW_STEPS, model.spec.num_steps))
    if math.isnan(first.per_step):
        return first
    if _is_command(model):
        return _without_start_up(first, model, executor)
    steps = max(_FEW_STEPS, int(_SECONDS_TO_TIME / max(first.per_step, 1e-6)))
    second = executor.call(_timed, model, min(steps, model.spec.num_steps))
    lanes = len(_lanes(model.spec))
    return dataclasses.replace(second, start_up=max(first.per_trial - second.per_trial, 0) * lanes)


def _is_command(job: Job) -> bool:
    return engine_named(job.engine.workload.engine).runs_commands


def _without_start_up(first: Pace, model: Job, executor: Executor) -> Pace:
    """Unless a command's steps are counted, its start-up is in their time. A longer run tells."""
    steps, training = min(_MORE_STEPS, model.spec.num_steps), first.per_step * _FEW_STEPS
    if steps <= _FEW_STEPS or first.per_trial > training:
        return first
    second = executor.call(_timed, model, steps)
    per_step = max((second.per_step * steps - training) / (steps - _FEW_STEPS), 0)
    per_trial = second.per_trial + (second.per_step - per_step) * steps
    return dataclasses.replace(second, per_trial=per_trial, per_step=per_step)


def _lanes(spec: TrialSpec) -> Sequence[int]:
    return range(min(spec.packing.width, _LANES_TO_TIME) if spec.packing else 1)


def _timed(host: Host, model: Job, num_steps: int) -> Pace:
    """Runs where the trials do, in a folder that it removes."""
    unknown = Pace(math.nan, math.nan, math.nan, math.nan, math.nan)
    if "BENCHHARNESS_DEVICE_MEMORY_GB" in os.environ:  # The devices are elsewhere.
        return unknown
    spec = dataclasses.replace(model.spec, num_steps=num_steps)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        jobs = [
            dataclasses.replace(model, path=Path(folder, str(lane)), spec=spec.with_seed(lane))
            for lane in _lanes(spec)
        ]
        began = time.perf_counter()
        host.rehearse(jobs)
        seconds = (time.perf_counter() - began) / len(jobs)
        records = [record for job in jobs if (record := read_record(job.path)).status == "done"]
        blocks: int = sum(file.stat().st_blocks for file in Path(folder).rglob("*"))
        crashes = [file.read_text() for job in jobs if (file := job.path / CRASH_FILE).exists()]
    if not records:
        ending = "".join(crashes[0].splitlines(keepends=True)[-6:]).rstrip() if crashes else ""
        return dataclasses.replace(unknown, crash=ending)
    reports = records[0].reports
    training = records[0].last("train_time")
    evaluating = float(reports["eval_time"].sum()) if "eval_time" in reports else 0.0
    rest = max(seconds - training - evaluating, 0)
    return Pace(
        0, rest, evaluating / len(reports), training / max(num_steps, 1), 512 * blocks / len(jobs)
    )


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
