"""Runs trials on Ray actors, which live as long as the study and so keep their compiled steps."""

import collections
import contextlib
import os
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from benchharness.engines.recording import WorkloadError, record_crash
from benchharness.errors import InputError
from benchharness.results.records import FINISHED
from benchharness.runtime.join_timeout import JOIN_TIMEOUT_VARIABLE, join_timeout
from benchharness.runtime.monitor import Monitor
from benchharness.storage.files import WriteError
from benchharness.storage.lock import DirectoryInUseError
from benchharness.studies.executors.host import Host, is_own
from benchharness.studies.executors.jobs import Job
from benchharness.studies.executors.ray_fencing import exit_when_cut_off
from benchharness.studies.executors.ray_session import ray_session

T = TypeVar("T")

_MAX_ATTEMPTS = 3
_PATIENCE_SECS = 600
"""For an autoscaler to replace a lost node, and for a file server to free that node's locks."""
_CPU_ONLY = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}


class _Worker:
    def __init__(self, working_directory: Path) -> None:
        import ray

        exit_when_cut_off(ray.nodes)
        with contextlib.suppress(OSError):  # Plugin modules are imported from here.
            os.chdir(working_directory)
        self._host = Host(Monitor(), True, contextlib.ExitStack())

    def call(self, method: Callable[..., Any], *arguments: Any) -> tuple[Any, list[Any]]:
        """Returns errors and warnings as values, since Ray would print them with tracebacks."""
        with warnings.catch_warnings(record=True) as caught:
            try:
                result = method(self._host, *arguments)
            except InputError as error:
                return InputError(str(error)), []
        return result, [(str(w.message), w.category if is_own(w) else Warning) for w in caught]

    def run(self, jobs: Sequence[Job], lock_wait_secs: float) -> Exception | None:
        deadline = time.monotonic() + lock_wait_secs
        while True:
            try:
                if jobs:
                    self._host.run(jobs)
                return None
            except DirectoryInUseError as error:
                if time.monotonic() >= deadline:
                    return error
                time.sleep(1)
            except (WriteError, WorkloadError) as error:
                return error


class OnRay:
    def __init__(
        self, address: str | None, cpus: float, gpus: float | None, resources: contextlib.ExitStack
    ) -> None:
        self._patience = join_timeout(_PATIENCE_SECS)
        self._ray = resources.enter_context(ray_session(address))
        # Ray hides no GPU from a worker that asks for none.
        environment = dict(_CPU_ONLY) if gpus == 0 else {}
        if gpus is None:
            gpus = min(self._ray.cluster_resources().get("GPU", 0), 1)
        self._needs = {"CPU": cpus, "GPU": gpus}
        if not self._capacity():
            raise InputError(
                f"no node of the Ray cluster has {cpus:g} CPUs and {gpus:g} GPUs. Lower "
                "cpus_per_trial or gpus_per_trial."
            )
        if 0 < gpus < 1:  # JAX would take most of the memory of a GPU that others need too.
            environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        options: dict[str, Any] = {"num_cpus": cpus, "num_gpus": gpus}
        if environment:
            options["runtime_env"] = {"env_vars": environment}
        self._actor_class = self._ray.remote(**options)(_Worker)
        self._idle: list[Any] = []
        self._calls: dict[Any, tuple[Any, Sequence[Job]]] = {}
        """A worker starts with an empty batch, so no job waits for one that Ray cannot schedule."""
        self._waiting: collections.deque[Sequence[Job]] = collections.deque()
        self._deaths: collections.Counter[Path | None] = collections.Counter()
        self._orphaned: set[Path] = set()  # Their dead workers' locks may linger.
        resources.callback(self._kill_workers)

    def has_room(self) -> bool:
        running = sum(bool(batch) for _, batch in self._calls.values())
        return running + len(self._waiting) < max(self._capacity(), 1)

    def submit(self, batch: Sequence[Job]) -> None:
        self._waiting.append(batch)

    def completed(self) -> Sequence[Job]:
        while True:
            while self._idle and self._waiting:
                self._start(self._idle.pop(), self._waiting.popleft())
            for _ in range(len(self._waiting) - len(self._starting())):
                if len(self._calls) < max(self._capacity(), 1):
                    self._start(self._actor_class.remote(Path.cwd()), [])
            if ended := self._collect(self._first_ended(list(self._calls))):
                return ended

    def call(self, method: Callable[..., T], *arguments: Any) -> T:
        for attempts_left in reversed(range(_MAX_ATTEMPTS)):
            while not self._idle:
                if not self._starting():
                    self._start(self._actor_class.remote(Path.cwd()), [])
                self._collect(self._first_ended(self._starting()))
            try:
                call = self._idle[-1].call.remote(method, *arguments)
                result, caught = self._ray.get(self._first_ended([call]))
                break
            except self._ray.exceptions.RayActorError as error:
                self._idle.pop()
                if not attempts_left:
                    raise OSError(f"the Ray worker that checked the study died: {error}") from None
        if isinstance(result, InputError):
            raise result
        for message, category in caught:
            warnings.warn(message, category)
        return result

    def _start(self, worker: Any, batch: Sequence[Job]) -> None:
        lock_wait_secs = self._patience if any(job.path in self._orphaned for job in batch) else 0
        self._calls[worker.run.remote(batch, lock_wait_secs)] = worker, batch

    def _starting(self) -> list[Any]:
        return [call for call, (_, batch) in self._calls.items() if not batch]

    def _collect(self, call: Any) -> Sequence[Job]:
        """The jobs that have ended with this call."""
        worker, batch = self._calls.pop(call)
        try:
            if write_error := self._ray.get(call):
                raise write_error
        except self._ray.exceptions.RayError as error:
            self._ray.kill(worker)
            return self._after_death(batch, error)
        del self._deaths[None]
        self._idle.append(worker)
        return batch

    def _after_death(self, batch: Sequence[Job], error: Exception) -> Sequence[Job]:
        self._orphaned.update(job.path for job in batch)
        if len(batch) > 1:  # One lane may be to blame, so each goes on in a pack of its own.
            finished = [job for job in batch if job.status() in FINISHED]
            self._waiting.extendleft([job] for job in batch if job not in finished)
            return finished
        self._deaths[path := batch[0].path if batch else None] += 1
        if self._deaths[None] > _MAX_ATTEMPTS * max(self._capacity(), 1):
            raise OSError(f"Ray's workers die as they start: {error}") from None
        if path and self._deaths[path] < _MAX_ATTEMPTS:
            self._waiting.appendleft(batch)  # It resumes from its checkpoint.
            return []
        if path:
            record_crash(path, f"{error}\nIts worker died {_MAX_ATTEMPTS} times.\n")
        return batch

    def _kill_workers(self) -> None:
        for worker in (*self._idle, *(worker for worker, _ in self._calls.values())):
            self._ray.kill(worker)

    def _first_ended(self, calls: list[Any]) -> Any:
        """Ray itself would wait for ever for a node that can run them."""
        lost_at = None
        while not (ended := self._ray.wait(calls, timeout=2)[0]):
            if self._capacity():
                lost_at = None
            elif lost_at is None:
                lost_at = time.monotonic()
                message = f"no node of the Ray cluster can run a trial. Waiting {self._patience} s."
                warnings.warn(message)
            elif time.monotonic() - lost_at > self._patience:
                raise OSError(
                    f"the Ray cluster has had no node that can run a trial for {self._patience} s. "
                    f"Add one, and the same command resumes. {JOIN_TIMEOUT_VARIABLE} sets the wait."
                )
        return ended[0]

    def _capacity(self) -> int:
        """How many trials fit on the nodes that the cluster has now."""
        return sum(
            min(int(node["Resources"].get(k, 0) / n + 1e-9) for k, n in self._needs.items() if n)
            for node in self._ray.nodes()
            if node["Alive"]
        )
