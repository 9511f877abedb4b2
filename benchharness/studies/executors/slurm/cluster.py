"""Submits, lists and cancels the jobs of one study.

They are found by their name, so a job is known even if the driver died as it submitted it.
submitit's own view of a job needs Slurm's accounting, which a cluster may lack.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchharness.engines.installation import installation
from benchharness.errors import InputError, import_extra
from benchharness.plan.manifest import digest
from benchharness.studies.executors.remote import CPU_ONLY
from benchharness.studies.executors.slurm.mailbox import Mailbox
from benchharness.studies.executors.slurm.request import RESERVED, minutes_in, read_sbatch_options
from benchharness.studies.executors.slurm.worker import Terms, work
from benchharness.studies.options import SweepOptions

_DEFAULT_MINUTES = 240
_SECS_TO_SAVE = 180
_IDLE_SECS = 60


class SlurmError(OSError):
    """One of Slurm's commands failed."""


class Listed(NamedTuple):
    is_current: bool
    """Whether it was submitted with this driver's settings and code."""
    waits_for: str
    """Slurm's reason, if it is pending."""


class Cluster:
    def __init__(self, folder: Path, mailbox: Mailbox, options: SweepOptions) -> None:
        self._submitit = import_extra("submitit", "the executor slurm", "slurm")
        if not shutil.which("sbatch"):
            raise InputError("the executor slurm needs sbatch. Run it on a cluster's login node.")
        if set("%\\") & set(str(folder)) or not str(folder).isprintable():
            raise InputError(f"Slurm cannot log to {folder}. Use a path without % or \\.")
        self._logs = folder / "logs"
        parameters = _parameters(options)
        self.minutes: int = parameters["time"]
        lead = min(_SECS_TO_SAVE, 60 * self.minutes // 4)
        parameters["additional_parameters"] |= {"signal": f"TERM@{lead}", "no-requeue": True}
        self._decided = {*RESERVED, *parameters["additional_parameters"], "partition", "timelimit"}
        self._terms = Terms(mailbox, 60 * self.minutes - lead, _IDLE_SECS, tuple(sys.path))
        self._prefix = f"benchharness-{digest(str(folder.resolve()))[:8]}-"
        origin = [parameters, str(Path.cwd()), sys.executable, installation()["harness"]]
        self._name = self._prefix + digest(origin)[:4]
        self._executor = self._submitit.SlurmExecutor(self._logs)
        self._executor.update_parameters(job_name=self._name, **parameters)

    def submit(self) -> str:
        environment = {k: v for k, v in os.environ.items() if not self._would_interfere(k)}
        try:
            with mock.patch.dict(os.environ, environment, clear=True):
                return str(self._executor.submit(work, self._terms).job_id)
        except RuntimeError as error:
            raise SlurmError(f"Slurm refused a job: {str(error).strip()}") from None

    def _would_interfere(self, variable: str) -> bool:
        """sbatch's variables beat a script's lines, and a driver's own job has other resources."""
        if variable.startswith("SBATCH_"):
            return variable.removeprefix("SBATCH_").lower().replace("_", "-") in self._decided
        is_of_a_job = "SLURM_JOB_ID" in os.environ and variable != "SLURM_CONF"
        return is_of_a_job and variable.startswith(("SLURM_", "SRUN_"))

    def jobs(self) -> dict[str, Listed]:
        """Those that have not ended."""
        own = f"--user={os.getuid()}"
        lines = _run("squeue", "--noheader", "--all", own, "--format=%i|%T|%r|%j").splitlines()
        return {
            job: Listed(name == self._name, reason if state == "PENDING" else "")
            for job, state, reason, name in (line.split("|", 3) for line in lines if "|" in line)
            if name.startswith(self._prefix)
        }

    def cancel(self, jobs: Collection[str]) -> None:
        if jobs:
            _run("scancel", "--quiet", *jobs)

    def log_of(self, job: str) -> str:
        """The end of it."""
        file = self._logs / f"{job}_0_log.out"
        if not file.exists():
            return f"Job {job} left no log. Do the nodes see {self._logs}?"
        lines = file.read_text(errors="replace").strip().splitlines()
        return "\n".join([f"{file} ends:", *lines[-10:]])


def _parameters(options: SweepOptions) -> dict[str, Any]:
    """submitit's. What the user leaves out follows from the partition."""
    more, gpus = read_sbatch_options(options.slurm_option), options.gpus_per_trial
    partition = options.slurm_partition or os.environ.get("SBATCH_PARTITION")
    partitions = _partitions(partition)
    names_gpus = any(
        k.startswith("gpus") or (k == "gres" and "gpu" in str(v)) for k, v in more.items()
    )
    if names_gpus and gpus is not None:
        raise InputError("gpus_per_trial and slurm_option both ask for GPUs. Leave one out.")
    if gpus is None and not names_gpus:
        gpus = any(each.has_gpus for each in partitions)
    if gpus:
        more["gres"] = ",".join(map(str, filter(None, [f"gpu:{int(gpus)}", more.get("gres")])))
    if gpus == 0:  # A node may not hide the GPUs of other jobs.
        setup = [f"export {name}={value}" for name, value in CPU_ONLY.items()]
    else:  # Set for the login node, it would leave the job's GPU unused.
        setup = ["unset JAX_PLATFORMS"] * (os.environ.get("JAX_PLATFORMS") == "cpu")
    limits = [p.minutes for p in partitions if p.minutes and (partition or p.is_default)]
    cpus = int(options.cpus_per_trial) if options.cpus_per_trial else None
    return {
        "partition": partition or None,
        "time": options.slurm_minutes or min([_DEFAULT_MINUTES, *limits]),
        "ntasks_per_node": 1,
        "cpus_per_task": cpus,
        "srun_args": [f"--cpus-per-task={cpus}"] if cpus else [],  # Slurm 22.05 passes none on.
        "setup": setup,
        "stderr_to_stdout": True,
        "wckey": None,
        "additional_parameters": more,
    }


class _Partition(NamedTuple):
    is_default: bool
    minutes: int | None
    has_gpus: bool


def _partitions(names: str | None) -> list[_Partition]:
    chosen = [f"--partition={names}"] if names else []
    lines = _run("sinfo", "--noheader", "--all", "--format=%P|%l|%G", *chosen).splitlines()
    return [
        _Partition(name.endswith("*"), minutes_in(limit), "gpu" in resources)
        for name, limit, resources in (line.split("|", 2) for line in lines if "|" in line)
    ]


def _run(*arguments: str) -> str:
    # A user's own defaults, such as SQUEUE_STATES or SCANCEL_INTERACTIVE, could hide a job.
    own = f"{arguments[0].upper()}_"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(own)}
    result = subprocess.run(
        arguments, capture_output=True, text=True, errors="replace", env=environment
    )
    if result.returncode:
        last_line = result.stderr.strip().rpartition("\n")[2]
        raise SlurmError(f"{arguments[0]} failed: {last_line}")
    return result.stdout
