"""The executor protocol, and the default executor, which runs trials in turn in this process."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from benchharness.studies.executors.jobs import Job, Plan, batches
from benchharness.studies.executors.running import run_batch
from benchharness.studies.spec.study_file import Study
from benchharness.training.trial.monitor import Monitor

if TYPE_CHECKING:
    from benchharness.studies.search.planning import Planner


class Executor(Protocol):
    def plan(self, study: Study, directory: Path, allow_code_change: bool) -> Plan:
        """Checks the trials where they will run, with that machine's data and devices.

        A later call for the same study adds the rounds that have become possible.
        """

    def run(self, jobs: Sequence[Job]) -> Iterator[Job]:
        """Yields each job when it has ended."""


class InProcess:
    def __init__(self, monitor: Monitor, resources: contextlib.ExitStack) -> None:
        from benchharness.training.workload.dataset_loading import reusing_datasets

        resources.enter_context(reusing_datasets())
        self._monitor = monitor
        self._planner: Planner | None = None

    def plan(self, study: Study, directory: Path, allow_code_change: bool) -> Plan:
        from benchharness.studies.search.planning import Planner

        if self._planner is None or self._planner.study.redraws != study.redraws:
            self._planner = Planner(study, directory, allow_code_change)
        return self._planner.plan()

    def run(self, jobs: Sequence[Job]) -> Iterator[Job]:
        for batch in batches(jobs):
            run_batch(batch, self._monitor)
            yield from batch
