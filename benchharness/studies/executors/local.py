"""The executor protocol, and the default executor, which runs trials in turn in this process."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from benchharness.studies.executors.jobs import Job, Plan, batches
from benchharness.studies.executors.running import run_batch
from benchharness.studies.spec.study_file import Study
from benchharness.training.trial.monitor import Monitor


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
        self._plan: Callable[[], Plan] | None = None

    def plan(self, study: Study, directory: Path, allow_code_change: bool) -> Plan:
        from benchharness.studies.search.planning import Planner

        self._plan = self._plan or Planner(study, directory, allow_code_change).plan
        return self._plan()

    def run(self, jobs: Sequence[Job]) -> Iterator[Job]:
        for batch in batches(jobs):
            run_batch(batch, self._monitor)
            yield from batch
