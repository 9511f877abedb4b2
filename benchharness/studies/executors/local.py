"""The default executor, which runs trials in turn in this process."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from benchharness.studies.executors.host import Host
from benchharness.studies.executors.jobs import Job

T = TypeVar("T")


class InProcess:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._batch: Sequence[Job] = ()

    def has_room(self) -> bool:
        return not self._batch

    def submit(self, batch: Sequence[Job]) -> None:
        self._batch = batch

    def completed(self) -> Sequence[Job]:
        batch, self._batch = self._batch, ()
        self._host.run(batch)
        return batch

    def call(self, method: Callable[..., T], *arguments: Any) -> T:
        return method(self._host, *arguments)
