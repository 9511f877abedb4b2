"""The driver's side: it posts tasks, waits for their answers, and sends again what was cut off."""

import collections
import contextlib
import dataclasses
import itertools
import math
import pickle
import secrets
import shutil
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from benchharness.engines.table import engine_named
from benchharness.plan.manifest import is_study
from benchharness.results.records import ENDED
from benchharness.runtime.join_timeout import join_timeout
from benchharness.runtime.monitor import Monitor, Preempted
from benchharness.storage.lock import writer_lock
from benchharness.storage.trial import TrialDirectory
from benchharness.studies.executors import remote
from benchharness.studies.executors.jobs import Job
from benchharness.studies.executors.slurm.cluster import Cluster
from benchharness.studies.executors.slurm.mailbox import Mailbox, Task
from benchharness.studies.executors.slurm.pool import Pool
from benchharness.studies.executors.slurm.worker import pause_after
from benchharness.studies.options import SweepOptions

T = TypeVar("T")

FOLDER = "slurm"
_DEFAULT_MAX_JOBS = 8
_REFRESH_SECS = 30
"""The study's page can change only between two waits for trials."""
_FILE_CACHE_SECS = 70
"""By default, an NFS client may take a minute to see that a file now exists."""


@dataclasses.dataclass(frozen=True)
class _Request:
    call: tuple[Any, ...]
    batch: Sequence[Job] = ()
    """Empty for `Executor.call`."""


class OnSlurm:
    def __init__(
        self,
        directory: Path,
        options: SweepOptions,
        monitor: Monitor,
        resources: contextlib.ExitStack,
    ) -> None:
        self._folder, self._monitor = directory.absolute() / FOLDER, monitor
        self._mailbox = Mailbox(self._folder / "tasks")
        self._cluster = Cluster(self._folder, self._mailbox, options)
        self._max_jobs = options.slurm_max_jobs or _DEFAULT_MAX_JOBS
        self._patience = join_timeout(remote.PATIENCE_SECS)
        self._new_folders = [p for p in (self._folder, *self._folder.parents) if not p.exists()]
        resources.enter_context(writer_lock(self._folder))
        self._mailbox.folder.mkdir(mode=0o700, exist_ok=True)  # Whoever can post can run code.
        self._mailbox.withdraw_all()
        self._pool = Pool(self._cluster, self._mailbox, self._patience, monitor.notice)
        resources.push(self._leave)
        monitor.defer_signals()  # Ctrl-C would end the process at once, and leave the jobs.
        self._token, self._numbers = secrets.token_hex(4), itertools.count()
        self._inherited = self._still_inherited(self._pool.jobs)
        self._held: list[Sequence[Job]] = []
        """Batches that wait until no earlier driver's job runs any of their trials."""
        self._posted: dict[str, tuple[_Request, object]] = {}
        """With the checkpoints that their trials had then."""
        self._answers: list[remote.Answer] = []
        self._ended: list[Job] = []
        self._deaths = remote.Deaths()
        self._setbacks: collections.Counter[Path | None] = collections.Counter()
        if options.allow_code_change:
            self._stop_inherited()

    def has_room(self) -> bool:
        return len(self._posted) + len(self._held) < self._max_jobs

    def submit(self, batch: Sequence[Job]) -> None:
        self._held.append(batch)
        self._release()

    def completed(self) -> Sequence[Job]:
        self._wait_for(self._ended, _REFRESH_SECS)
        ended, self._ended = self._ended, []
        began = time.monotonic()
        for job in ended:
            while job.status() not in ENDED and time.monotonic() - began < _FILE_CACHE_SECS:
                time.sleep(1)
        return ended

    def call(self, method: Callable[..., T], *arguments: Any) -> T:
        self._post(_Request((method, *arguments)))
        self._wait_for(self._answers)
        return self._answers.pop().unwrap()

    def _wait_for(self, arrivals: list[Any], at_most_secs: float = math.inf) -> None:
        began = time.monotonic()
        while True:
            if self._monitor.signal_number:
                raise Preempted(self._monitor.signal_number)
            gone = self._pool.ended()
            self._collect()  # After that, since a job may answer just before it ends.
            for job in gone:
                self._recover(job)
            self._release()
            if arrivals or time.monotonic() - began > at_most_secs:
                return
            self._pool.grow(min(len(self._posted) + len(self._inherited), self._max_jobs))
            time.sleep(pause_after(time.monotonic() - began))

    def _post(self, request: _Request) -> None:
        batch = request.batch
        can_resume = not (batch and engine_named(batch[0].engine.workload.engine).runs_commands)
        trials = [str(job.path) for job in batch]
        # Calls go first. Each attempt has its own name, so a lost node's late answer is ignored.
        name = f"{int(bool(batch))}-{next(self._numbers):09}-{self._token}"
        self._posted[name] = request, _checkpoints(batch)
        self._mailbox.post(name, Task(self._token, trials, can_resume, pickle.dumps(request.call)))

    def _release(self) -> None:
        self._inherited = self._still_inherited(self._inherited)
        busy = {trial for trials in self._inherited.values() for trial in trials}
        held, self._held = self._held, []
        for batch in held:
            if any(job.path.resolve() in busy for job in batch):
                self._held.append(batch)
            else:
                self._post(_Request((remote.run_unfinished, batch, self._patience), batch))

    def _stop_inherited(self) -> None:
        """They have loaded the former code, and would finish a retest that must run again."""
        self._cluster.cancel(self._inherited)
        while self._inherited:
            self._wait_for([], at_most_secs=1)

    def _still_inherited(self, jobs: Iterable[str]) -> dict[str, list[Path]]:
        """The trials that each of these jobs runs for an earlier driver."""
        return {
            job: [Path(trial).resolve() for trial in task.trials]
            for job in jobs
            for task in self._mailbox.held_by(job).values()
            if task.driver != self._token
        }

    def _collect(self) -> None:
        for name, content in self._mailbox.collect().items():
            if name in self._posted:
                (request, _), answer = self._posted.pop(name), pickle.loads(content)
                if request.batch:
                    answer.unwrap()
                    self._ended += request.batch
                else:
                    del self._setbacks[None]
                    self._answers.append(answer)

    def _recover(self, job: str) -> None:
        names, why = list(self._mailbox.held_by(job)), self._mailbox.why_stopped(job)
        self._mailbox.dismiss(job)
        for request, before in (self._posted.pop(name) for name in names if name in self._posted):
            self._monitor.notice(f"slurm: job {job} was cut off, and another goes on with its work")
            is_blameless = why == "interrupted" or _checkpoints(request.batch) != before
            if is_blameless:
                self._post(request)
            elif request.batch and why is None:
                ended, again = self._deaths.after(request.batch, self._cluster.log_of(job))
                self._ended += ended
                self._held += again
            else:
                self._count_setback(request, job, is_too_slow=why == "too slow")
                self._post(request)

    def _count_setback(self, request: _Request, job: str, is_too_slow: bool) -> None:
        self._setbacks[path := request.batch[0].path if request.batch else None] += 1
        if self._setbacks[path] < remote.MAX_ATTEMPTS:
            return
        if is_too_slow:
            raise OSError(
                f"{path or 'the check of the study'} neither ends nor saves a checkpoint within a "
                f"job's {self._cluster.minutes} min. Raise slurm_time."
            )
        raise OSError(f"the Slurm job that checked the study died. {self._cluster.log_of(job)}")

    def _leave(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Ctrl-C cancels every job, and SIGTERM none. A mistyped command spares adopted trials."""
        number = error.signal_number if isinstance(error, Preempted) else None
        if number == signal.SIGTERM:
            return
        self._mailbox.withdraw_all()
        is_interrupt = number == signal.SIGINT or isinstance(error, KeyboardInterrupt)
        self._pool.cancel(but=() if is_interrupt else self._inherited)
        is_needed = is_study(self._folder.parent) or isinstance(error, OSError)  # For its logs.
        if self._new_folders and not is_needed and self._pool.empties_soon():
            self._remove_folders()

    def _remove_folders(self) -> None:
        """After a dry run, or a study that was refused."""
        shutil.rmtree(self._folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            for folder in self._new_folders[1:]:
                folder.rmdir()


def _checkpoints(batch: Sequence[Job]) -> list[list[Path]]:
    return [TrialDirectory(job.path).checkpoints()[:1] for job in batch]
