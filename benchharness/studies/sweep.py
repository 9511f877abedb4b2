"""Runs a study: check, tune, select, retest, report."""

import collections
import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from benchharness.analysis.report.writing import WrittenReport, write_report
from benchharness.engines.table import engine_named
from benchharness.errors import InputError
from benchharness.formats.documents import PathLike
from benchharness.formats.locations import PathOrBucket
from benchharness.hyperparameters.values import convert
from benchharness.plan.manifest import write_manifest
from benchharness.results import explanations
from benchharness.results.records import (
    CRASH_FILE,
    ENDED,
    FINISHED,
)
from benchharness.results.study_results import check_has_target
from benchharness.storage.buckets.folders import with_urls
from benchharness.storage.files import check_writable
from benchharness.storage.lock import writer_lock
from benchharness.studies.course import Course, connect
from benchharness.studies.directory import study_directory
from benchharness.studies.executors.jobs import Job, Plan, batches
from benchharness.studies.executors.protocol import Executor
from benchharness.studies.options import SweepOptions, read_options
from benchharness.studies.progress import PhaseProgress, StudyMonitor
from benchharness.studies.spec.study_file import StudySource
from benchharness.studies.status.live_page import LivePage


@dataclasses.dataclass(frozen=True)
class Outcome:
    crashed: list[Job]
    report: WrittenReport | None
    has_rounds_left: bool
    advice: str = ""
    """For a shard or a phase: what must run next."""
    crash_message: str = ""


def _crash_message(crashed: list[Job]) -> str:
    file = crashed[0].path / CRASH_FILE
    lines = file.read_text(errors="replace").strip().splitlines()
    is_command = engine_named(crashed[0].engine.workload.engine).runs_commands
    cause = "\n".join(lines if is_command else lines[-1:])
    return with_urls(
        f"{len(crashed)} of the trials crashed, and running the study again retries "
        f"them. {file} ends: {cause}"
    )


def run_study(
    study: StudySource, experiment_dir: PathLike, *, dry_run: bool = False, **options: Any
) -> pd.DataFrame | None:
    """Runs or resumes a study, writes its report, and returns the table `summary.csv`.

    A trial that crashes gives a warning. A shard, or the phase `tune`, reports nothing and returns
    None.

    Args:
        study: A YAML or JSON file, the name of a shipped study, or a dict with a file's keys.
        experiment_dir: The study's own directory.
        dry_run: Only check the study, and return a table of the tuning trials planned so far.
        **options: The flags of `benchharness sweep` from `executor` on.

    Raises:
        InputError: Before any trial runs.

    Example:
        >>> import benchharness as bh
        >>> from pathlib import Path
        >>> _ = Path("tiny.yaml").write_text('''
        ... num_studies: 1
        ... num_seeds: 1
        ... workloads:
        ...   digits: {num_train_steps: 2, target: {metric: valid/ce_loss, mode: below}}
        ... algorithms:
        ...   sgd: {search_space: none}
        ... ''')
        >>> summary = bh.run_study("tiny.yaml", "runs/tiny")
        >>> summary[["workload", "algorithm", "num_runs"]].values.tolist()
        [['digits', 'sgd', 1]]
    """
    directory = convert(experiment_dir, PathOrBucket, "experiment_dir")
    checked = read_options(options)
    dry_run = convert(dry_run, bool, "dry_run")
    with study_directory(directory, checked, dry_run=dry_run) as directory:
        if dry_run:
            return pd.DataFrame(
                map(describe_job, check_study(study, directory, checked).jobs("tune"))
            )
        outcome = sweep(study, directory, checked, StudyMonitor())
        if outcome.crashed:
            warnings.warn(outcome.crash_message, stacklevel=2)
    return outcome.report.tables["summary"] if outcome.report else None


def describe_job(job: Job) -> dict[str, Any]:
    about = {"workload": job.workload, "algorithm": job.algorithm, "hparams": job.hparams}
    return about | {"trial_dir": with_urls(str(job.path))}


def check_study(study: StudySource, directory: Path, options: SweepOptions) -> Plan:
    with checked_course(study, directory, options, StudyMonitor()) as course:
        return course.plan()


@contextlib.contextmanager
def checked_course(
    source: StudySource,
    directory: Path,
    options: SweepOptions,
    monitor: StudyMonitor,
    executor: Executor | None = None,
) -> Iterator[Course]:
    """`executor` takes the place of the one that `options` name."""
    with contextlib.ExitStack() as resources:
        yield Course(
            source,
            directory,
            options,
            lambda study: executor or connect(study, directory, options, monitor, resources),
        )


def sweep(
    source: StudySource,
    directory: Path,
    options: SweepOptions,
    monitor: StudyMonitor,
    executor: Executor | None = None,
) -> Outcome:
    check_writable(directory)  # Before the trials are checked, which can take minutes.
    with checked_course(source, directory, options, monitor, executor) as course:
        return run_course(course, directory, options, monitor)


def run_course(
    course: Course, directory: Path, options: SweepOptions, monitor: StudyMonitor
) -> Outcome:
    index, count = options.shard_numbers
    if options.phase == "retest":
        _check_tuning_ended(course.plan())
    with contextlib.ExitStack() as locks:
        locks.enter_context(writer_lock(directory, shared=bool(options.shard)))
        if options.shard:
            locks.enter_context(writer_lock(directory / ".shards" / f"{index}-of-{count}"))
        loop = _Loop(course, course.begin(), options, monitor)
        while True:
            for phase in [options.phase] if options.phase else ["tune", "retest"]:
                loop.run(phase)
            # A retest may ask for more budgets or repeats.
            if not (loop.plan.awaits_retests and loop.plan_again()) or options.phase:
                break
        is_partial = options.shard or options.phase == "tune"
        report = None if is_partial else write_report([directory], read=loop.plan.read)
        advice, crash = _advice(loop.plan, options), loop.crashed and _crash_message(loop.crashed)
        return Outcome(loop.crashed, report, loop.plan.has_rounds_left, advice, crash or "")


@dataclasses.dataclass
class _Loop:
    course: Course
    plan: Plan
    options: SweepOptions
    monitor: StudyMonitor

    def __post_init__(self) -> None:
        self.crashed: list[Job] = []
        self._page = None if self.options.phase else LivePage()
        self._seen: set[Path] = set()  # A crashed trial is retried by the next sweep, not this one.

    def run(self, phase: str) -> None:
        """Submits, waits for one result, and plans again whenever a worker would otherwise idle."""
        executor, shards = self.course.executor, self.options.shard_numbers[1]
        progress = PhaseProgress(self.monitor, phase, shards, not self.options.phase)
        queue: collections.deque[list[Job]] = collections.deque()
        running, has_news, has_changed = 0, False, True
        while queue or running or has_news or has_changed:
            if has_changed:
                jobs, left, has_reused = self._new_jobs(phase)
                progress.planned(self.plan, jobs, len(left) + running)
                queue.extend(batches(left))
                has_changed, has_news = False, has_reused and phase == "tune"
            elif queue and executor.has_room():
                running += len(queue[0])
                executor.submit(queue.popleft())
            elif has_news and not queue and executor.has_room():
                has_news, has_changed = False, self.plan_again()
            else:
                if self._page:
                    self._page.update(self.plan)
                for job in executor.completed():
                    running, record = running - 1, self.plan.read(job.path)
                    if record.status == "crashed":
                        self.crashed.append(job)
                    progress.ended(job, record)
                    check_has_target(job.target, record)
                has_news = phase == "tune"

    def plan_again(self) -> bool:
        """Whether the plan has changed."""
        before, self.plan = self.plan, self.course.plan()
        if has_changed := self.plan.manifest != before.manifest:
            write_manifest(self.plan.directory, self.plan.manifest)
        return has_changed

    def _new_jobs(self, phase: str) -> tuple[list[Job], list[Job], bool]:
        """All of this shard, those of them to submit, and whether any other was reused."""
        index, count = self.options.shard_numbers
        jobs = [job for job in self.plan.jobs(phase) if count == 1 or job.shard(count) == index]
        new = [job for job in jobs if job.path not in self._seen and job.status() not in FINISHED]
        self._seen.update(job.path for job in jobs)
        for job in new:
            explanations.forget(job.path)
        left = [job for job in new if not self.course.library.supply(job)]
        return jobs, left, len(left) < len(new)


def _advice(plan: Plan, options: SweepOptions) -> str:
    untuned = (job for job in plan.jobs("tune") if job.status() not in ENDED)
    if options.phase == "retest" and (plan.has_rounds_left or any(untuned)):
        return "When every shard has ended, run both phases again: more trials may follow."
    if options.phase == "tune" and options.shard and plan.has_open_searches:
        return "When every shard has ended, run them all again: rounds may be left."
    return ""


def _check_tuning_ended(plan: Plan) -> None:
    # Other shards' retests may already have added budgets or repeats for the next turn.
    seeds = {*itertools.chain(*plan.manifest.tuning_seeds[: plan.manifest.first_repeats])}
    jobs = (job for job in plan.jobs("tune") if not job.engine.workload.is_automatic)
    left = [job for job in jobs if job.hparams["rng_seed"] in seeds and job.status() not in ENDED]
    if left:
        raise InputError(
            f"the retest cannot start: {len(left)} of the tuning trials have not ended, such as "
            f"{left[0].path}. Run --phase=tune, with every shard, once for each round."
        )
