"""Tells a monitor how far a phase has come, its best value so far, and the time left."""

import dataclasses
from collections.abc import Sequence
from time import monotonic

from benchharness.results.records import Record
from benchharness.results.study_results import Run
from benchharness.runtime.monitor import Monitor
from benchharness.studies.executors.jobs import Job, Plan
from benchharness.studies.status.standing import best_in_words


@dataclasses.dataclass(frozen=True)
class Standing:
    total: int
    """The phase's trials. With rounds left, an estimate."""
    best: str
    """In tuning, the best result of this trial's algorithm on its workload; or empty."""
    seconds_left: float
    """Until the sweep ends, at the pace so far."""


class StudyMonitor(Monitor):
    """Receives a study's progress, and that of the trials that run in this process."""

    owns_process = False
    """Whether the process is the sweep's own, so that an engine may change its settings."""

    def phase_began(self, phase: str, finished: int, total: int) -> None:
        """`finished` counts the phase's trials that an earlier run completed."""

    def stands_at(self, standing: Standing) -> None:
        """It comes just before each `trial_ended`."""

    def trial_ended(self, label: str, status: str) -> None:
        """`status` is done, diverged, pruned or crashed."""


class PhaseProgress:
    def __init__(self, monitor: StudyMonitor, phase: str, shards: int, retest_follows: bool):
        self._monitor, self._phase, self._shards = monitor, phase, shards
        self._retest_follows = retest_follows and phase == "tune"
        self._began: float | None = None
        self._ended = 0
        self._best: dict[tuple[str, str], Run | None] = {}

    def planned(self, plan: Plan, jobs: Sequence[Job], num_left: int) -> None:
        manifest, self._jobs, self._read = plan.manifest, jobs, plan.read
        self._workloads = {workload.name: workload for workload in manifest.workloads}
        unplanned = 0
        if self._phase == "tune" and self._shards == 1:
            unplanned = sum(
                max(manifest.trials_of(workload) - len(search.repeats[repeat]), 0)
                for workload in manifest.workloads
                for search in workload.with_tuning
                for repeat in search.open_repeats
            )
        retested = sum(len(each.all_searches) for each in manifest.workloads if not each.is_pilot)
        retests = retested * sum(map(len, manifest.retest_seeds))
        self._total = len(jobs) + unplanned
        self._left = num_left + unplanned + (retests if self._retest_follows else 0)
        if self._began is None:
            self._began = monotonic()
            self._monitor.phase_began(self._phase, len(jobs) - num_left, self._total)

    def ended(self, job: Job, record: Record) -> None:
        assert self._began is not None
        self._ended, self._left = self._ended + 1, self._left - 1
        seconds = (monotonic() - self._began) / self._ended * self._left
        best = self._best_after(job, record) if self._phase == "tune" else ""
        self._monitor.stands_at(Standing(self._total, best, seconds))
        self._monitor.trial_ended(f"{job.workload}: {job.algorithm}", job.status())

    def _best_after(self, job: Job, record: Record) -> str:
        key = job.workload, job.algorithm
        if key in self._best:
            runs = [self._best[key], self._run(job, record)]
        else:  # An earlier sweep may have run some.
            own = [one for one in self._jobs if (one.workload, one.algorithm) == key]
            runs = [self._run(one, self._read(one.path)) for one in own]
        done = [run for run in runs if run and run.status == "done"]
        best = self._best[key] = min(done, key=lambda run: run.rank, default=None)
        return best_in_words([best] if best else [])

    def _run(self, job: Job, record: Record) -> Run:
        workload, seed = self._workloads[job.workload], job.hparams["rng_seed"]
        return Run(workload, job.algorithm, "tune", 0, job.point, seed, record)
