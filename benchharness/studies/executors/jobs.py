"""A study's trials as jobs, and how any executor runs one."""

import contextlib
import dataclasses
import os
import socket
import time
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchharness import legacy
from benchharness.analysis.results.manifest import Manifest, Point, Target, digest
from benchharness.analysis.results.records import (
    CRASH_FILE,
    PLACEMENT_FILE,
    read_record,
    read_status,
)
from benchharness.analysis.results.study_results import load_results, pruned_at
from benchharness.errors import InputError, TrainingDivergedError
from benchharness.registry.plugins import load_missing_plugins
from benchharness.storage.files import WriteError, write_atomically, write_json
from benchharness.storage.lock import DirectoryInUseError
from benchharness.training.options import RunOptions
from benchharness.training.trial.monitor import Monitor


@dataclasses.dataclass(frozen=True)
class Job:
    workload: str
    algorithm: str
    path: Path
    target: Target
    point: Point
    hparams: Mapping[str, Any]
    options: RunOptions
    plugins: tuple[str, ...]
    is_format_1: bool

    def shard(self, count: int) -> int:
        """Hashes the trial's path, so its shard does not depend on which trials are left."""
        return int(digest(self.path.parts[-3:]), 16) % count

    def is_pruned(self) -> bool:
        """Decided from the reports alone, so a kill cannot come between them and the decision."""
        if not self.point.pruning_limits:
            return False
        return pruned_at(self.target, self.point, read_record(self.path).reports) is not None

    def status(self) -> str:
        return "pruned" if self.is_pruned() else read_status(self.path)


@dataclasses.dataclass(frozen=True)
class Plan:
    directory: Path
    manifest: Manifest
    plugins: tuple[str, ...]
    trials: Mapping[tuple[str, str], tuple[Mapping[str, Any], RunOptions]]
    """The hparams and options of each (workload name, point id)."""

    @property
    def has_rounds_left(self) -> bool:
        return any(s.open_repeats for w in self.manifest.workloads for s in w.searches)

    def jobs(self, phase: str) -> Iterator[Job]:
        """The jobs of a phase. The retest's are selected from the tuning results on the disk."""
        if phase == "tune":
            trials = [
                (workload, search, point, seed)
                for workload in self.manifest.workloads
                for search in workload.searches
                for points, seeds in zip(search.repeats, self.manifest.tuning_seeds, strict=True)
                for point, seed in zip(points, seeds, strict=False)
            ]
        else:
            trials = [
                (workload.plan, entry.search, _unpruned(run.point), run.seed)
                for workload in load_results(self.directory, self.manifest).workloads
                for entry in workload.entries
                for run in entry.retests
            ]
        for workload, search, point, seed in trials:
            hparams, options = self.trials[workload.name, point.id]
            path = self.directory / workload.trial_folder(search, point, seed)
            about = workload.name, search.algorithm, path, workload.target, point
            is_format_1 = self.manifest.format_version == 1
            yield Job(*about, {**hparams, "rng_seed": seed}, options, self.plugins, is_format_1)


def _unpruned(point: Point) -> Point:
    return dataclasses.replace(point, pruning_limits=())


def run_job(job: Job, monitor: Monitor) -> None:
    """Runs one trial, and records its outcome or its crash in the trial's directory.

    A signal, a full disk and a second writer are not the trial's fault, so they propagate and end
    the sweep. Recorded as crashes, they would exclude the trial from the selection.
    """
    from benchharness.training.trainer import run_trial

    began = time.time()
    try:
        (job.path / CRASH_FILE).unlink(missing_ok=True)
        load_missing_plugins(job.plugins)
        with legacy.reading(job.is_format_1):
            reports = run_trial(job.hparams, job.path, job.options, monitor)
            with contextlib.closing(reports):
                for _ in reports:
                    if job.is_pruned():
                        break
    except TrainingDivergedError:
        pass
    except (WriteError, DirectoryInUseError):
        raise
    except InputError as error:
        record_crash(job, f"{error}\n")
        return
    except (Exception, SystemExit):
        record_crash(job, traceback.format_exc())
        return
    placement = {"host": socket.gethostname(), "gpus": _own_gpus(), "began": began}
    write_json(job.path / PLACEMENT_FILE, placement | {"ended": time.time()})


def _own_gpus() -> str:
    """This process's GPUs as the machine numbers them. Slurm renumbers each job's from 0."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    allocated = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS", "")
    if visible is None or not allocated:
        return allocated if visible is None else visible
    by_index = {str(index): gpu for index, gpu in enumerate(allocated.split(","))}
    indices = visible.split(",")
    is_renumbered = all(index in by_index for index in indices)
    return ",".join(by_index[index] for index in indices) if is_renumbered else visible


def record_crash(job: Job, cause: str) -> None:
    write_atomically(job.path / CRASH_FILE, cause.encode(errors="replace"))
