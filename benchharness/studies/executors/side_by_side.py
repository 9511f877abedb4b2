"""Runs the trials of commands at once on this machine, each on its own GPUs or threads."""

import contextlib
import contextvars
import math
import os
import shutil
import subprocess
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, TypeVar

import psutil

from benchharness.engines.slots import SLOT, Slot
from benchharness.engines.table import engine_named
from benchharness.errors import InputError
from benchharness.runtime import gpu_memory
from benchharness.studies.executors.host import Host
from benchharness.studies.executors.jobs import Job

T = TypeVar("T")

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class SideBySide:
    """A thread waits for each command. The trials of any other engine run alone, in this one."""

    def __init__(
        self, host: Host, environments: Sequence[dict[str, str]], resources: contextlib.ExitStack
    ) -> None:
        self._host, is_cancelled = host, threading.Event()
        self._slots = [Slot(environment, is_cancelled) for environment in environments]
        self._running: dict[futures.Future[None], tuple[Sequence[Job], Slot]] = {}
        self._alone: Sequence[Job] = ()
        self._threads = resources.enter_context(futures.ThreadPoolExecutor(len(self._slots)))
        resources.callback(is_cancelled.set)

    def has_room(self) -> bool:
        return not self._alone and len(self._running) < len(self._slots)

    def submit(self, batch: Sequence[Job]) -> None:
        if not engine_named(batch[0].engine.workload.engine).runs_commands:
            self._alone = batch
            return
        taken = [id(slot) for _, slot in self._running.values()]
        slot = next(slot for slot in self._slots if id(slot) not in taken)
        self._running[self._threads.submit(_within, slot, self._host.run, batch)] = batch, slot

    def completed(self) -> Sequence[Job]:
        if not self._running:
            batch, self._alone = self._alone, ()
            self._host.run(batch)
            return batch
        ended = next(futures.as_completed(self._running))
        batch, _ = self._running.pop(ended)
        ended.result()
        return batch

    def call(self, method: Callable[..., T], *arguments: Any) -> T:
        return _within(self._slots[0], method, self._host, *arguments)


def _within(slot: Slot, function: Callable[..., T], *arguments: Any) -> T:
    context = contextvars.copy_context()
    context.run(SLOT.set, slot)
    return context.run(function, *arguments)


def shares(cpus: float | None, gpus: float | None, is_timed: bool) -> list[dict[str, str]]:
    """The environment of each trial that runs at once. Timed ones do not share a CPU unasked."""
    present, process = _gpus(), psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
    each = float(bool(present)) if gpus is None else gpus
    if each > len(present) or (cpus or 0) > cores or (each > 1 and each % 1):
        raise InputError(
            f"a trial cannot have {cpus or 1:g} CPUs and {each:g} GPUs: this machine has "
            f"{cores} and {len(present)}. Lower cpus_per_trial or gpus_per_trial."
        )
    if each >= 1:
        starts = range(0, len(present) - int(each) + 1, int(each))
        devices = [",".join(present[start : start + int(each)]) for start in starts]
    elif each:
        devices = present * math.floor(1 / each + 1e-9)
    else:
        devices = [""] * (1 if is_timed and not cpus else math.floor(cores / (cpus or 1)))
    devices = devices[: math.floor(cores / cpus)] if cpus else devices
    threads = str(max(int(cpus or cores / len(devices)), 1))
    limits = {name: threads for name in _THREAD_VARIABLES if cpus or name not in os.environ}
    limits |= gpu_memory.environment_for(each)
    return [limits | {"CUDA_VISIBLE_DEVICES": own} for own in devices]


def _gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in map(str.strip, visible.split(",")) if name not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return list(map(str, range(sum(line.startswith("GPU ") for line in listing.splitlines()))))
