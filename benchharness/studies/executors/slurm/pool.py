"""Keeps as many jobs in Slurm's queue as there is work for, and tells which have ended."""

import contextlib
import math
import time
from collections.abc import Callable, Collection

from benchharness.errors import InputError
from benchharness.studies.executors.remote import MAX_ATTEMPTS
from benchharness.studies.executors.slurm.cluster import Cluster, SlurmError
from benchharness.studies.executors.slurm.mailbox import Mailbox

_ASK_EVERY_SECS = 5.0
_MAX_BACKOFF_SECS = 300
_ONLY_STARTING = ("", "None")


class Pool:
    """It adopts the jobs of an earlier driver, and cancels those that had other settings."""

    def __init__(
        self, cluster: Cluster, mailbox: Mailbox, patience: float, notice: Callable[[str], None]
    ) -> None:
        self._cluster, self._mailbox = cluster, mailbox
        self._patience, self._notice = patience, notice
        listed = cluster.jobs()
        outdated = {job for job in listed if not listed[job].is_current}
        cluster.cancel(outdated)
        self.jobs = set(listed)
        for job in mailbox.members() - self.jobs:
            mailbox.dismiss(job)
        if adopted := sorted(self.jobs - outdated):
            notice(f"slurm: adopted the jobs {', '.join(adopted)}")
        self._own: set[str] = set()
        """Those that this driver submitted."""
        self._failures = 0
        self._asked = self._heard = time.monotonic()
        self._held_until = -math.inf

    def grow(self, size: int) -> None:
        while len(self.jobs) < size and time.monotonic() >= self._held_until:
            try:
                job = self._cluster.submit()
            except SlurmError as error:
                if not (self._own or self.jobs):
                    raise InputError(str(error)) from None
                self._back_off(str(error))  # As at a limit on a user's jobs.
            else:
                self.jobs.add(job)
                self._own.add(job)

    def ended(self) -> set[str]:
        """Those that have left the queue since the last call. The caller dismisses them."""
        if time.monotonic() - self._asked < _ASK_EVERY_SECS:
            return set()
        self._asked = time.monotonic()
        try:
            listed = self._cluster.jobs()
        except SlurmError as error:  # The jobs outlast a restart of the controller.
            if self._asked - self._heard > self._patience:
                raise
            self._notice(f"slurm: {error}")
            return set()
        self._heard = time.monotonic()
        for reason in {job.waits_for for job in listed.values()}.difference(_ONLY_STARTING):
            if reason == "PartitionTimeLimit":
                raise InputError("slurm_time is above the partition's limit, so no job can start.")
            self._notice(f"slurm: a job is pending ({reason})")
        ended, self.jobs = self.jobs - listed.keys(), set(listed)
        members = self._mailbox.members()
        if ended & members:
            self._failures = 0
        if failed := (ended - members) & self._own:
            self._back_off(
                f"a job ended before it took a task. {self._cluster.log_of(max(failed))}"
            )
        return ended

    def cancel(self, but: Collection[str]) -> None:
        with contextlib.suppress(SlurmError):  # They end by themselves when they are idle.
            self._cluster.cancel(self._cluster.jobs().keys() - set(but))

    def empties_soon(self) -> bool:
        with contextlib.suppress(SlurmError):
            for pause in (0.2, 0.5, 1, 2, 4, 8):
                if not self._cluster.jobs():
                    return True
                time.sleep(pause)
        return False

    def _back_off(self, cause: str) -> None:
        """One bad node, or a full queue, does not end a study whose other jobs work."""
        self._failures += 1
        if self._failures >= MAX_ATTEMPTS and not self.jobs:
            raise SlurmError(cause)
        self._notice(f"slurm: {cause}")
        wait = _ASK_EVERY_SECS * 2 ** min(self._failures - 1, 20)
        self._held_until = time.monotonic() + min(wait, _MAX_BACKOFF_SECS)
