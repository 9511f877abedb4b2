"""What a study asks of the place where its trials run."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from benchharness.studies.executors.jobs import Job

T = TypeVar("T")


class Executor(Protocol):
    """It keeps a `Host` wherever trials run, and knows nothing of searches."""

    def has_room(self) -> bool:
        """Whether a batch that is submitted now would start."""

    def submit(self, batch: Sequence[Job]) -> None:
        """The jobs run together, in one call of `Host.run`."""

    def completed(self) -> Sequence[Job]:
        """Waits for submitted jobs to end, and returns them. After a long wait, perhaps none."""

    def call(self, method: Callable[..., T], *arguments: Any) -> T:
        """Calls a method of a free `Host`, which has the data and the devices to check a trial."""
