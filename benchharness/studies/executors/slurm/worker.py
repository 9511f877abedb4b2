"""What a Slurm job runs: it takes tasks until none comes, or until Slurm stops it.

A child process does the work, so that this one answers a signal even during a long compilation.
A task that is not answered stays in the job's folder, for the driver to send again.
"""

import contextlib
import dataclasses
import math
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection

from benchharness.runtime.monitor import Monitor, Preempted
from benchharness.studies.executors.slurm.mailbox import Mailbox, Task

_EARLY_SECS = 90
"""Slurm may signal a minute early, and the job's clock starts before this process does."""


@dataclasses.dataclass(frozen=True)
class Terms:
    mailbox: Mailbox
    seconds: float
    """From the job's start until Slurm asks it to end."""
    idle_secs: float
    import_path: Sequence[str]


def work(terms: Terms) -> None:
    sys.path[:] = terms.import_path
    _Worker(terms, os.environ["SLURM_JOB_ID"]).run()


class _Worker:
    def __init__(self, terms: Terms, job: str) -> None:
        self._terms, self._mailbox, self._job = terms, terms.mailbox, job
        self._deadline = time.monotonic() + terms.seconds
        self._child: _Child | None = None
        self._is_stopping = self._has_run_trials = False

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._stop)
        self._mailbox.join(self._job)
        longest = -math.inf  # Of the trials that would have to start again if they were stopped.
        try:
            while time.monotonic() + longest < self._deadline and (taken := self._next()):
                (name, task), began = taken, time.monotonic()
                for trial in task.trials:
                    print(trial, flush=True)
                answer = self._answer(task)
                # Slurm signals a command too, whose end is then no fault of its own.
                if answer is None or self._is_stopping:
                    return
                self._mailbox.reply(self._job, name, answer)
                self._has_run_trials |= bool(task.trials)
                if not task.can_resume:
                    longest = max(longest, time.monotonic() - began)
        finally:
            if self._child:
                self._child.close()

    def _next(self) -> tuple[str, Task] | None:
        began = time.monotonic()
        while not self._is_stopping and (idle := time.monotonic() - began) < self._terms.idle_secs:
            if taken := self._mailbox.take(self._job):
                return taken
            time.sleep(pause_after(idle))
        return None

    def _answer(self, task: Task) -> bytes | None:
        # Another driver may have other plugins, or other workloads of the same names.
        if self._child and self._child.driver != task.driver:
            self._child.close()
            self._child = None
        child = self._child = self._child or _Child(task.driver)
        if self._is_stopping:
            return None
        with contextlib.suppress(EOFError, ConnectionError):
            child.pipe.send_bytes(task.call)
            while not child.pipe.poll(1):
                if self._job not in self._mailbox.members():
                    child.process.kill()  # Its trial has gone to another job.
                if not child.process.is_alive():  # A process that it forked may hold the pipe.
                    raise EOFError
            return child.pipe.recv_bytes()
        child.process.join()
        print(f"The worker's process ended with code {child.process.exitcode}.", flush=True)
        return None

    def _stop(self, number: int, frame: object) -> None:
        if self._is_stopping:
            return
        self._is_stopping = True
        if self._child:
            self._child.process.terminate()
        is_at_limit = time.monotonic() > self._deadline - _EARLY_SECS
        is_too_slow = is_at_limit and not self._has_run_trials
        self._mailbox.note_stop(self._job, "too slow" if is_too_slow else "interrupted")


def pause_after(waited_secs: float) -> float:
    """Calls follow each other quickly, and a file server should not be asked often for hours."""
    return min(0.005 + waited_secs / 10, 1)


class _Child:
    def __init__(self, driver: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.driver, (self.pipe, other_end) = driver, context.Pipe()
        self.process = context.Process(target=_serve, args=(other_end,))
        self.process.start()
        other_end.close()

    def close(self) -> None:
        self.pipe.close()
        self.process.join(30)
        self.process.kill()


def _serve(pipe: Connection) -> None:
    from benchharness.studies.executors.host import Host
    from benchharness.studies.executors.remote import Answer, answer

    monitor = Monitor()
    signal.signal(signal.SIGTERM, lambda number, _: setattr(monitor, "signal_number", number))
    with contextlib.ExitStack() as resources, contextlib.suppress(EOFError, Preempted):
        host = Host(monitor, True, resources)
        while not monitor.signal_number:
            call = pipe.recv_bytes()
            try:
                reply = pickle.dumps(answer(host, *pickle.loads(call)))
            except Exception:
                error = RuntimeError(f"in a Slurm job:\n{traceback.format_exc()}")
                reply = pickle.dumps(Answer(error=error))
            pipe.send_bytes(reply)
