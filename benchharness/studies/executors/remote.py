"""A `Host` in another process, which may die. Ray's executor and Slurm's both use it."""

import collections
import contextlib
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchharness.engines.recording import record_crash
from benchharness.errors import InputError
from benchharness.results.records import FINISHED
from benchharness.storage.files import WriteError
from benchharness.storage.lock import DirectoryInUseError
from benchharness.studies.executors.host import Host, is_own
from benchharness.studies.executors.jobs import Job

MAX_ATTEMPTS = 3
PATIENCE_SECS = 600
"""For a cluster to come back, and for a file server to free a lost node's locks."""
CPU_ONLY = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}


class Answer(NamedTuple):
    """Errors and warnings travel as values, so that the driver shows them as a local run does."""

    value: Any = None
    error: Exception | None = None
    warned: Sequence[tuple[str, type[Warning]]] = ()

    def unwrap(self) -> Any:
        if self.error:
            raise self.error
        for message, category in self.warned:
            warnings.warn(message, category)
        return self.value


def answer(host: Host, method: Callable[..., Any], *arguments: Any) -> Answer:
    with warnings.catch_warnings(record=True) as caught:
        try:
            value = method(host, *arguments)
        except InputError as error:
            return Answer(error=InputError(str(error)))
        except WriteError as error:
            return Answer(error=error)
    return Answer(
        value, None, [(str(w.message), w.category if is_own(w) else Warning) for w in caught]
    )


def run_unfinished(host: Host, batch: Sequence[Job], lock_wait_secs: float) -> None:
    """An earlier worker may have finished some of the jobs, or still hold their locks."""
    deadline = time.monotonic() + lock_wait_secs
    while left := [job for job in batch if job.status() not in FINISHED]:
        is_last_try = time.monotonic() >= deadline
        with contextlib.nullcontext() if is_last_try else contextlib.suppress(DirectoryInUseError):
            return host.run(left)
        time.sleep(1)
    return None


class Deaths:
    """Counts how often each trial's worker has died."""

    def __init__(self) -> None:
        self._counts: collections.Counter[Path] = collections.Counter()

    def after(self, batch: Sequence[Job], cause: str) -> tuple[list[Job], list[list[Job]]]:
        """The jobs that have ended, and the batches that go on from their checkpoints."""
        ended = [job for job in batch if job.status() in FINISHED]
        # One lane may be to blame, so each goes on in a pack of its own.
        again = [[job] for job in batch if job not in ended]
        if len(batch) == 1 and again:
            self._counts[path := batch[0].path] += 1
            if self._counts[path] >= MAX_ATTEMPTS:
                record_crash(path, f"{cause}\nIts worker died {MAX_ATTEMPTS} times.\n")
                return list(batch), []
        return ended, again
