"""Runs trials on Ray actors, which live as long as the study and so keep their compiled steps."""

import collections
import contextlib
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchharness.analysis.results.records import FINISHED
from benchharness.errors import InputError
from benchharness.runtime.join_timeout import JOIN_TIMEOUT_VARIABLE, join_timeout
from benchharness.storage.files import WriteError
from benchharness.storage.lock import DirectoryInUseError
from benchharness.studies.executors.jobs import Job, Plan, batches
from benchharness.studies.executors.local import InProcess
from benchharness.studies.executors.ray_fencing import exit_when_cut_off
from benchharness.studies.executors.ray_session import ray_session
from benchharness.studies.executors.running import record_crash
from benchharness.studies.spec.study_file import Study
from benchharness.training.trial.monitor import Monitor

_MAX_ATTEMPTS = 3
_PATIENCE_SECS = 600
"""For an autoscaler to replace a lost node, and for a file server to free that node's locks."""
_CPU_ONLY = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}


class _Worker:
    def __init__(self, working_directory: Path) -> None:
        import ray

        from benchharness.runtime import process_settings

        exit_when_cut_off(ray.nodes)
        process_settings.tune()
        with contextlib.suppress(OSError):  # Plugin modules are imported from here.
            os.chdir(working_directory)
        self._resources = contextlib.ExitStack()
        self._executor = InProcess(Monitor(), self._resources)

    def plan(self, *arguments: Any) -> tuple[Plan | InputError, list[str]]:
        """Returns errors and warnings as values, since Ray would print them with tracebacks."""
        with warnings.catch_warnings(record=True) as caught:
            try:
                return self._executor.plan(*arguments), [str(item.message) for item in caught]
            except InputError as error:
                return InputError(str(error)), []

    def run(self, jobs: Sequence[Job], lock_wait_secs: float) -> Exception | None:
        deadline = time.monotonic() + lock_wait_secs
        while True:
            try:
                list(self._executor.run(jobs))
                return None
            except DirectoryInUseError as error:
                if time.monotonic() >= deadline:
                    return error
                time.sleep(1)
            except WriteError as error:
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
        self._workers: list[Any] = []
        resources.callback(lambda: [self._ray.kill(worker) for worker in self._workers])

    def plan(self, study: Study, directory: Path, allow_code_change: bool) -> Plan:
        while True:
            # The oldest worker remembers the rounds that it has planned.
            is_new = not self._workers
            worker = self._new_worker() if is_new else self._workers[0]
            try:
                call = worker.plan.remote(study, directory, allow_code_change)
                plan, messages = self._ray.get(self._first_ended([call]))
                break
            except self._ray.exceptions.RayActorError as error:
                if is_new:
                    raise OSError(f"the Ray worker that checked the study died: {error}") from None
                self._workers.remove(worker)
        if isinstance(plan, InputError):
            raise plan
        for message in messages:
            warnings.warn(message, stacklevel=1)
        return plan

    def run(self, jobs: Sequence[Job]) -> Iterator[Job]:
        waiting, calls = collections.deque(batches(jobs)), {}
        deaths: collections.Counter[Path | None] = collections.Counter()
        orphaned: set[Path] = set()  # Their dead workers' locks may linger.

        def submit(worker: Any, batch: list[Job]) -> None:
            lock_wait_secs = self._patience if any(job.path in orphaned for job in batch) else 0
            calls[worker.run.remote(batch, lock_wait_secs)] = worker, batch

        while waiting or any(batch for _, batch in calls.values()):
            # A worker starts with an empty call, so no job waits for one that Ray cannot schedule.
            busy = [worker for worker, _ in calls.values()]
            idle = [worker for worker in self._workers if worker not in busy]
            for _ in range(min(max(self._capacity(), 1) - len(calls), len(waiting))):
                submit(idle.pop() if idle else self._new_worker(), [])
            call = self._first_ended(list(calls))
            worker, batch = calls.pop(call)
            try:
                if write_error := self._ray.get(call):
                    raise write_error
            except self._ray.exceptions.RayError as error:
                self._workers.remove(worker)
                self._ray.kill(worker)
                orphaned.update(job.path for job in batch)
                if len(batch) > 1:
                    # One lane may be to blame, so each goes on in a pack of its own.
                    waiting.extendleft([job] for job in batch if job.status() not in FINISHED)
                    yield from (job for job in batch if job.status() in FINISHED)
                    continue
                deaths[path := batch[0].path if batch else None] += 1
                if deaths[None] > _MAX_ATTEMPTS * max(self._capacity(), 1):
                    raise OSError(f"Ray's workers die as they start: {error}") from None
                if batch and deaths[path] < _MAX_ATTEMPTS:
                    waiting.appendleft(batch)  # It resumes from its checkpoint.
                    continue
                if batch:
                    record_crash(batch[0], f"{error}\nIts worker died {_MAX_ATTEMPTS} times.\n")
            else:
                del deaths[None]
                if waiting:
                    submit(worker, waiting.popleft())
            yield from batch

    def _first_ended(self, calls: list[Any]) -> Any:
        """Ray itself would wait for ever for a node that can run them."""
        lost_at = None
        while not (ended := self._ray.wait(calls, timeout=2)[0]):
            if self._capacity():
                lost_at = None
            elif lost_at is None:
                lost_at = time.monotonic()
                message = f"no node of the Ray cluster can run a trial. Waiting {self._patience} s."
                warnings.warn(message, stacklevel=1)
            elif time.monotonic() - lost_at > self._patience:
                raise OSError(
                    f"the Ray cluster has had no node that can run a trial for {self._patience} s. "
                    f"Add one, and the same command resumes. {JOIN_TIMEOUT_VARIABLE} sets the wait."
                )
        return ended[0]

    def _new_worker(self) -> Any:
        self._workers.append(self._actor_class.remote(Path.cwd()))
        return self._workers[-1]

    def _capacity(self) -> int:
        """How many trials fit on the nodes that the cluster has now."""
        return sum(
            min(int(node["Resources"].get(k, 0) / n + 1e-9) for k, n in self._needs.items() if n)
            for node in self._ray.nodes()
            if node["Alive"]
        )
