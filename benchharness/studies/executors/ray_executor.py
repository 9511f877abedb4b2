"""Runs trials on Ray actors, which live as long as the study and so keep their compiled steps."""

import collections
import contextlib
import os
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from benchharness.errors import InputError
from benchharness.runtime import gpu_memory
from benchharness.runtime.join_timeout import JOIN_TIMEOUT_VARIABLE, join_timeout
from benchharness.runtime.monitor import Monitor
from benchharness.studies.executors import remote
from benchharness.studies.executors.host import Host
from benchharness.studies.executors.jobs import Job
from benchharness.studies.executors.ray_fencing import exit_when_cut_off
from benchharness.studies.executors.ray_session import ray_session

T = TypeVar("T")


class _Worker:
    def __init__(self, working_directory: Path) -> None:
        import ray

        exit_when_cut_off(ray.nodes)
        with contextlib.suppress(OSError):  # Plugin modules are imported from here.
            os.chdir(working_directory)
        self._host = Host(Monitor(), True, contextlib.ExitStack())

    def call(self, method: Callable[..., Any], *arguments: Any) -> remote.Answer:
        return remote.answer(self._host, method, *arguments)


class OnRay:
    def __init__(
        self, address: str | None, cpus: float, gpus: float | None, resources: contextlib.ExitStack
    ) -> None:
        self._patience = join_timeout(remote.PATIENCE_SECS)
        self._ray = resources.enter_context(ray_session(address))
        # Ray hides no GPU from a worker that asks for none.
        environment = dict(remote.CPU_ONLY) if gpus == 0 else {}
        if gpus is None:
            gpus = min(self._ray.cluster_resources().get("GPU", 0), 1)
        self._needs = {"CPU": cpus, "GPU": gpus}
        if not self._capacity():
            raise InputError(
                f"no node of the Ray cluster has {cpus:g} CPUs and {gpus:g} GPUs. Lower "
                "cpus_per_trial or gpus_per_trial."
            )
        environment |= gpu_memory.environment_for(gpus)
        options: dict[str, Any] = {"num_cpus": cpus, "num_gpus": gpus}
        if environment:
            options["runtime_env"] = {"env_vars": environment}
        self._actor_class = self._ray.remote(**options)(_Worker)
        self._idle: list[Any] = []
        self._calls: dict[Any, tuple[Any, Sequence[Job]]] = {}
        """A worker starts with an empty batch, so no job waits for one that Ray cannot schedule."""
        self._waiting: collections.deque[Sequence[Job]] = collections.deque()
        self._deaths, self._failed_starts = remote.Deaths(), 0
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
        for attempts_left in reversed(range(remote.MAX_ATTEMPTS)):
            while not self._idle:
                if not self._starting():
                    self._start(self._actor_class.remote(Path.cwd()), [])
                self._collect(self._first_ended(self._starting()))
            try:
                call = self._idle[-1].call.remote(method, *arguments)
                answer = self._ray.get(self._first_ended([call]))
                break
            except self._ray.exceptions.RayActorError as error:
                self._idle.pop()
                if not attempts_left:
                    raise OSError(f"the Ray worker that checked the study died: {error}") from None
        return answer.unwrap()

    def _start(self, worker: Any, batch: Sequence[Job]) -> None:
        lock_wait_secs = self._patience if any(job.path in self._orphaned for job in batch) else 0
        self._calls[worker.call.remote(remote.run_unfinished, batch, lock_wait_secs)] = (
            worker,
            batch,
        )

    def _starting(self) -> list[Any]:
        return [call for call, (_, batch) in self._calls.items() if not batch]

    def _collect(self, call: Any) -> Sequence[Job]:
        """The jobs that have ended with this call."""
        worker, batch = self._calls.pop(call)
        try:
            self._ray.get(call).unwrap()
        except self._ray.exceptions.RayError as error:
            self._ray.kill(worker)
            return self._after_death(batch, error)
        self._failed_starts = 0
        self._idle.append(worker)
        return batch

    def _after_death(self, batch: Sequence[Job], error: Exception) -> Sequence[Job]:
        self._orphaned.update(job.path for job in batch)
        self._failed_starts += not batch
        if self._failed_starts > remote.MAX_ATTEMPTS * max(self._capacity(), 1):
            raise OSError(f"Ray's workers die as they start: {error}") from None
        ended, again = self._deaths.after(batch, str(error))
        self._waiting.extendleft(again)
        return ended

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
