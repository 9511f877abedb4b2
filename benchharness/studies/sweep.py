"""Runs a study: check, tune, select, retest, report."""

import collections
import contextlib
import dataclasses
import functools
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from benchharness.analysis.report.writing import REPORT_FILE, WrittenReport, write_report
from benchharness.errors import InputError
from benchharness.formats.documents import PathLike
from benchharness.hyperparameters.bounds import NonNegative, Positive
from benchharness.hyperparameters.values import convert
from benchharness.plan import manifest as manifests
from benchharness.plan.fields import read_fields
from benchharness.results import explanations
from benchharness.results.records import (
    CRASH_FILE,
    ENDED,
    FINISHED,
    read_record,
)
from benchharness.results.study_results import check_has_target
from benchharness.storage.files import check_writable
from benchharness.storage.lock import writer_lock
from benchharness.storage.trackers.protocol import TrackerName
from benchharness.studies.executors.host import Host
from benchharness.studies.executors.jobs import Job, Plan, batches
from benchharness.studies.executors.local import InProcess
from benchharness.studies.executors.protocol import Executor
from benchharness.studies.executors.ray_executor import OnRay
from benchharness.studies.history import History, check_is_same_study
from benchharness.studies.progress import PhaseProgress, StudyMonitor
from benchharness.studies.provenance.source import keep_source
from benchharness.studies.search.planning import Planner
from benchharness.studies.spec.study_file import StudySource, read_study
from benchharness.studies.superseded import set_aside, superseded_retests


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepOptions:
    """The keywords of `run_study`, and the flags of the same names."""

    executor: Literal["local", "ray"] = "local"
    ray_address: str | None = None
    cpus_per_trial: Positive | None = None
    gpus_per_trial: NonNegative | None = None
    phase: Literal["tune", "retest"] | None = None
    shard: str | None = None
    allow_code_change: bool = False
    confirm: bool = False
    tracker: tuple[TrackerName, ...] = ()

    def __post_init__(self) -> None:
        for name in ("ray_address", "cpus_per_trial", "gpus_per_trial"):
            if getattr(self, name) is not None and self.executor != "ray":
                raise InputError(f"{name} needs --executor=ray.")
        index, count = self.shard_numbers
        if index >= count:
            raise InputError(f"shard must be I/N with I from 0 to N - 1, not {self.shard}.")
        if self.shard and not self.phase:
            raise InputError("shard needs --phase=tune, and when all have ended, --phase=retest.")

    @property
    def shard_numbers(self) -> tuple[int, int]:
        """I and N of `--shard=I/N`, or (0, 0) if it is malformed."""
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", self.shard or "0/1")
        return (int(match[1]), int(match[2])) if match else (0, 0)


@dataclasses.dataclass(frozen=True)
class Outcome:
    crashed: list[Job]
    report: WrittenReport | None
    has_rounds_left: bool

    @property
    def crash_message(self) -> str:
        file = self.crashed[0].path / CRASH_FILE
        cause = file.read_text(errors="replace").strip().splitlines()[-1]
        return (
            f"{len(self.crashed)} of the trials crashed, and running the study again retries "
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
    directory = convert(experiment_dir, Path, "experiment_dir")
    if isinstance(options.get("tracker"), str):
        options["tracker"] = [options["tracker"]]
    checked = read_fields(SweepOptions, options, "")
    if convert(dry_run, bool, "dry_run"):
        return pd.DataFrame(map(describe_job, check_study(study, directory, checked).jobs("tune")))
    outcome = sweep(study, directory, checked, StudyMonitor())
    if outcome.crashed:
        warnings.warn(outcome.crash_message, stacklevel=2)
    return outcome.report.tables["summary"] if outcome.report else None


def describe_job(job: Job) -> dict[str, Any]:
    about = {"workload": job.workload, "algorithm": job.algorithm, "hparams": job.hparams}
    return about | {"trial_dir": str(job.path)}


def check_study(study: StudySource, directory: Path, options: SweepOptions) -> Plan:
    with contextlib.ExitStack() as resources:
        connect = functools.partial(_executor, options, StudyMonitor(), resources)
        return _Course(study, directory, options, connect).plan()


def sweep(
    source: StudySource,
    directory: Path,
    options: SweepOptions,
    monitor: StudyMonitor,
    executor: Executor | None = None,
) -> Outcome:
    """`executor` takes the place of the one that `options` name."""
    check_writable(directory)  # Before the trials are checked, which can take minutes.
    index, count = options.shard_numbers
    with contextlib.ExitStack() as resources:
        course = _Course(
            source, directory, options, lambda: executor or _executor(options, monitor, resources)
        )
        plan = course.plan()
        if options.phase == "retest":
            _check_tuning_ended(plan)
        resources.enter_context(writer_lock(directory, shared=bool(options.shard)))
        if options.shard:
            resources.enter_context(writer_lock(directory / ".shards" / f"{index}-of-{count}"))
        manifests.write_manifest(directory, plan.manifest)
        set_aside(course.superseded)
        keep_source(directory, course.study, plan.code)
        crashed: list[Job] = []
        for phase in [options.phase] if options.phase else ["tune", "retest"]:
            progress = PhaseProgress(monitor, phase, count, retest_follows=not options.phase)
            plan = _run_phase(course, plan, phase, options, progress, crashed)
        is_partial = options.shard or options.phase == "tune"
        report = None if is_partial else write_report([directory])
        return Outcome(crashed, report, plan.has_rounds_left)


def _run_phase(
    course: "_Course",
    plan: Plan,
    phase: str,
    options: SweepOptions,
    progress: PhaseProgress,
    crashed: list[Job],
) -> Plan:
    """Submits, waits for one result, and plans again whenever a worker would otherwise idle."""
    (index, count), executor = options.shard_numbers, course.executor
    workloads = {workload.name: workload for workload in plan.manifest.workloads}
    seen: set[Path] = set()  # A crashed trial is retried by the next sweep, not this one.
    running, has_news = 0, False

    def new_batches() -> collections.deque[list[Job]]:
        jobs = [job for job in plan.jobs(phase) if count == 1 or job.shard(count) == index]
        left = [job for job in jobs if job.path not in seen and job.status() not in FINISHED]
        seen.update(job.path for job in jobs)
        for job in left:
            explanations.forget(job.path)
        progress.planned(plan, jobs, len(left) + running)
        return collections.deque(batches(left))

    queue = new_batches()
    while queue or running or has_news:
        if queue and executor.has_room():
            running += len(queue[0])
            executor.submit(queue.popleft())
        elif has_news and not queue and executor.has_room():
            before, plan, has_news = plan, course.plan(), False
            if plan.manifest != before.manifest:
                manifests.write_manifest(plan.directory, plan.manifest)
                queue = new_batches()
        else:
            for job in executor.completed():
                running, record = running - 1, read_record(job.path)
                if record.status == "crashed":
                    crashed.append(job)
                progress.ended(job, record)
                check_has_target(workloads[job.workload], record)
            has_news = phase == "tune"
    return plan


def _executor(
    options: SweepOptions, monitor: StudyMonitor, resources: contextlib.ExitStack
) -> Executor:
    if options.executor == "ray":
        needs = options.cpus_per_trial or 1, options.gpus_per_trial
        return OnRay(options.ray_address, *needs, resources)
    return InProcess(Host(monitor, monitor.owns_process, resources))


class _Course:
    """A study over what its directory has stored, with the executor that checks and runs it."""

    def __init__(
        self,
        source: StudySource,
        directory: Path,
        options: SweepOptions,
        connect: Callable[[], Executor],
    ) -> None:
        before = _earlier_manifest(directory)
        study = read_study(source, before.settings if before else None)
        preferences = dataclasses.replace(
            study.preferences, trackers=options.tracker, allow_code_change=options.allow_code_change
        )
        study = dataclasses.replace(
            study, preferences=preferences, redraws=before.redraws if before else 0
        )
        if options.confirm and not (before and (directory / REPORT_FILE).exists()):
            raise InputError(f"{directory} has no report to confirm. Run it without --confirm.")
        self.executor, directory = connect(), directory.absolute()
        self._planner = Planner(study, directory, before, self.executor)
        first = self._planner.plan()
        check_is_same_study(before, first)
        self._history = History.of(study, first, before)
        if options.confirm and not self._history.is_confirming(first):
            self._history = self._history.confirmed(study)
            study = dataclasses.replace(study, redraws=study.redraws + 1)
            self._planner = Planner(study, directory, before, self.executor)
        self.study = study
        self.superseded = superseded_retests(self.plan(), self.executor) if before else {}
        if self.superseded and (directory / REPORT_FILE).exists():
            self._history = self._history.with_edit("the code changed, and its retests ran again")

    def plan(self) -> Plan:
        """As far as the finished trials allow."""
        return self._history.recorded_in(self._planner.plan())


def _earlier_manifest(directory: Path) -> manifests.Manifest | None:
    """None for a new study. Refuses a directory with other files that it would overwrite."""
    if manifests.is_study(directory):
        return manifests.read_manifest(directory)
    taken = [manifests.FILE_NAME, "meta_data.json"]
    if not (directory / "trials").is_dir():
        taken += [REPORT_FILE, "summary.csv", "comparisons.csv", "trials.csv", "scores.csv"]
    for name in taken:
        # Check again, since another shard may just have started the study.
        if (directory / name).exists() and not manifests.is_study(directory):
            raise InputError(f"{directory} has a {name} that is no study's. Use another directory.")
    return None


def _check_tuning_ended(plan: Plan) -> None:
    left = [job for job in plan.jobs("tune") if job.status() not in ENDED]
    if left:
        raise InputError(
            f"the retest cannot start: {len(left)} of the tuning trials have not ended, such as "
            f"{left[0].path}. Run --phase=tune, with every shard, once for each round."
        )
