"""How any executor runs jobs, alone or in a pack, and records how they ended."""

import contextlib
import os
import socket
import time
import traceback
import warnings
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

from benchharness.analysis.results.records import CRASH_FILE, PLACEMENT_FILE
from benchharness.errors import InputError, TrainingDivergedError
from benchharness.registry.plugins import load_missing_plugins
from benchharness.storage.files import WriteError, write_atomically, write_json
from benchharness.storage.lock import DirectoryInUseError
from benchharness.studies.executors.jobs import Job
from benchharness.training.trial.arrangement import Arrangement
from benchharness.training.trial.monitor import Monitor

if TYPE_CHECKING:
    from benchharness.training.packs.pack import Pack


def run_batch(jobs: Sequence[Job], monitor: Monitor) -> None:
    """Runs one of the lists that `batches` gives, and records each outcome or crash.

    A signal, a full disk and a second writer are not a trial's fault, so they propagate and end
    the sweep. Recorded as crashes, they would exclude the trial from the selection.
    """
    while jobs:
        pack = _pack_for(jobs[0])
        count = pack.width if pack else 1
        lanes, jobs = jobs[:count], jobs[count:]
        _take_turns([_turns(job, monitor, pack) for job in lanes])
        if pack and pack.has_failed and len(lanes) > 1:
            # One lane may be to blame, so each goes on in a pack of its own.
            for job in lanes:
                if job.status() == "crashed":
                    run_batch([job], monitor)


def record_crash(job: Job, cause: str) -> None:
    write_atomically(job.path / CRASH_FILE, cause.encode(errors="replace"))


def _pack_for(job: Job) -> "Pack | None":
    if job.packing is None:
        return None
    from benchharness.hyperparameters.config import read_config
    from benchharness.training.packs.pack import Pack
    from benchharness.training.packs.widths import fitting_width
    from benchharness.training.setup import TrialSetup

    try:
        load_missing_plugins(job.plugins)
        config = read_config(job.hparams)
        setup = TrialSetup.for_training(config, job.options)
        width = fitting_width(setup, job.packing.width)
        return Pack(setup, width) if width > 1 else None
    except Exception as error:  # If the fault is the trial's own, it will crash alone.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        warnings.warn(
            f"{job.algorithm} on {job.workload} runs unpacked, after {cause}", stacklevel=1
        )
        return None


def _take_turns(running: list[Generator[bool]]) -> None:
    with contextlib.ExitStack() as stack:
        for turns in running:
            stack.callback(turns.close)  # If one is stopped, all save.
        while running:
            running = [turns for turns in running if next(turns, False)]


def _turns(job: Job, monitor: Monitor, pack: "Pack | None") -> Generator[bool]:
    from benchharness.training.trainer import run_in_turns

    began, arrangement = time.time(), Arrangement(pack, job.spares_last_save, job.pruner())
    try:
        (job.path / CRASH_FILE).unlink(missing_ok=True)
        load_missing_plugins(job.plugins)
        turns = run_in_turns(job.hparams, job.path, job.options, monitor, arrangement)
        with contextlib.closing(turns):
            for _ in turns:
                yield True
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
