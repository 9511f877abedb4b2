"""Times a few steps of a trial, where the trials run."""

import dataclasses
import math
import os
import tempfile
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

from benchharness.engines.table import engine_named
from benchharness.plan.identity import TrialSpec
from benchharness.results.records import CRASH_FILE, read_record
from benchharness.studies.executors.host import Host
from benchharness.studies.executors.jobs import Job
from benchharness.studies.executors.protocol import Executor

_FEW_STEPS, _SECONDS_TO_TIME, _LANES_TO_TIME = 8, 0.5, 4
_MORE_STEPS = 64


@dataclasses.dataclass(frozen=True)
class Pace:
    start_up: float
    per_trial: float
    per_report: float
    per_step: float
    num_bytes: float
    crash: str = ""


def pace_of(model: Job, executor: Executor) -> Pace:
    """A first short trial compiles. A second is as long as can be timed in a moment."""
    first = executor.call(_timed, model, min(_FEW_STEPS, model.spec.num_steps))
    if math.isnan(first.per_step):
        return first
    if is_command(model):
        return _without_start_up(first, model, executor)
    steps = max(_FEW_STEPS, int(_SECONDS_TO_TIME / max(first.per_step, 1e-6)))
    second = executor.call(_timed, model, min(steps, model.spec.num_steps))
    lanes = len(_lanes(model.spec))
    return dataclasses.replace(second, start_up=max(first.per_trial - second.per_trial, 0) * lanes)


def is_command(job: Job) -> bool:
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
