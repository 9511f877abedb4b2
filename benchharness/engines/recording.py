"""What any engine leaves in a trial's directory."""

import contextlib
import math
import os
import socket
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from benchharness.engines.installation import installation
from benchharness.engines.slots import SLOT
from benchharness.errors import InputError, TrainingDivergedError
from benchharness.hyperparameters.values import to_plain
from benchharness.plan.identity import TrialSpec
from benchharness.results.records import CRASH_FILE, PLACEMENT_FILE
from benchharness.storage.files import WriteError, write_atomically, write_json
from benchharness.storage.lock import DirectoryInUseError, writer_lock
from benchharness.storage.measurements import MeasurementFile
from benchharness.storage.trial import TrialDirectory


class WorkloadError(InputError):
    """A trial shows a fault that the others would have too, so the sweep ends."""


@contextlib.contextmanager
def recording(folder: Path, spec: TrialSpec) -> Iterator[None]:
    """Records where and when the trial inside ran, or why it crashed.

    A signal, a full disk and a second writer are not a trial's fault, so they propagate and end
    the sweep. Recorded as crashes, they would exclude the trial from the selection.
    """
    began = time.time()
    try:
        (folder / CRASH_FILE).unlink(missing_ok=True)
        with contextlib.suppress(TrainingDivergedError):
            yield
    except (WriteError, DirectoryInUseError):
        raise
    except WorkloadError as error:
        record_crash(folder, f"{error}\n")
        raise WorkloadError(f"{folder}: {error}") from None
    except InputError as error:
        record_crash(folder, f"{error}\n")
    except (Exception, SystemExit):
        record_crash(folder, traceback.format_exc())
    else:
        placement = {"host": socket.gethostname(), "gpus": _own_gpus(), "began": began}
        write_json(
            folder / PLACEMENT_FILE,
            placement | {"ended": time.time(), "id": spec.id} | installation(),
        )


def record_crash(folder: Path, cause: str) -> None:
    write_atomically(folder / CRASH_FILE, cause.encode(errors="replace"))


def begin_trial(directory: TrialDirectory, spec: TrialSpec, **more: Any) -> dict[str, Any]:
    """Returns its metadata. The caller holds the lock."""
    metadata = {
        "status": "incomplete",
        "stop_reason": None,
        "run_options": {**to_plain(spec.options), "num_train_steps": spec.num_steps},
        "data_fingerprint": spec.fingerprint.get("data"),
        "plugins": {},
        **more,
    }
    write_json(directory.hparams_file, to_plain(spec.hparams))
    directory.write_metadata(metadata)
    directory.measurements_file.unlink(missing_ok=True)
    return metadata


def write_trial(
    folder: Path,
    spec: TrialSpec,
    reports: Iterable[Mapping[str, Any]],
    should_stop: Callable[[Mapping[str, Any]], bool],
) -> None:
    """Writes a trial from its start. It diverges at a report with a value that is not finite."""
    directory, began, step = TrialDirectory(folder), time.monotonic(), 0
    with writer_lock(folder):
        metadata = begin_trial(directory, spec)
        rows, ending = MeasurementFile(directory.measurements_file), "done"
        for report in reports:
            step = report["global_step"]
            if not all(map(math.isfinite, report.values())):
                ending = "diverged"
                break
            rows.append({"train_time": time.monotonic() - began, **report})
            if should_stop(report):
                rows.sync()
                return
        rows.sync()
        reason = "num_train_steps" if ending == "done" else None
        directory.write_metadata(
            metadata | {"status": ending, "stop_reason": reason, "global_step": step}
        )


def _own_gpus() -> str:
    """This process's GPUs as the machine numbers them. Slurm renumbers each job's from 0."""
    visible = {**os.environ, **SLOT.get().environment}.get("CUDA_VISIBLE_DEVICES")
    allocated = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS", "")
    if visible is None or not allocated:
        return allocated if visible is None else visible
    by_index = {str(index): gpu for index, gpu in enumerate(allocated.split(","))}
    indices = visible.split(",")
    is_renumbered = all(index in by_index for index in indices)
    return ",".join(by_index[index] for index in indices) if is_renumbered else visible
