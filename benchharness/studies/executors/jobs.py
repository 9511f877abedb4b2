"""A study's trials as jobs, and how any executor runs one."""

import dataclasses
import os
import socket
import time
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchharness import legacy
from benchharness.analysis.results.manifest import Manifest, digest
from benchharness.analysis.results.records import CRASH_FILE, PLACEMENT_FILE
from benchharness.analysis.results.study_results import load_results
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
    searched: Mapping[str, Any]
    hparams: Mapping[str, Any]
    options: RunOptions
    plugins: tuple[str, ...]
    is_format_1: bool

    def shard(self, count: int) -> int:
        """Hashes the trial's path, so its shard does not depend on which trials are left."""
        return int(digest(self.path.parts[-3:]), 16) % count


@dataclasses.dataclass(frozen=True)
class Plan:
    directory: Path
    manifest: Manifest
    plugins: tuple[str, ...]
    trials: Mapping[tuple[str, str], tuple[Mapping[str, Any], RunOptions]]
    """The hparams and options of each (workload name, point id)."""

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
                (workload.plan, entry.search, run.point, run.seed)
                for workload in load_results(self.directory, self.manifest).workloads
                for entry in workload.entries
                for run in entry.retests
            ]
        for workload, search, point, seed in trials:
            hparams, options = self.trials[workload.name, point.id]
            path = self.directory / workload.trial_folder(search, point, seed)
            about = workload.name, search.algorithm, path, point.hparams
            is_format_1 = self.manifest.format_version == 1
            yield Job(*about, {**hparams, "rng_seed": seed}, options, self.plugins, is_format_1)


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
            for _ in run_trial(job.hparams, job.path, job.options, monitor):
                pass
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
