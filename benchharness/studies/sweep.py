"""Runs a study: check, tune, select, retest, report."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pandas as pd

from benchharness.analysis.report.writing import REPORT_FILE, WrittenReport, write_report
from benchharness.analysis.results import manifest as manifests
from benchharness.analysis.results.records import (
    CRASH_FILE,
    ENDED,
    FINISHED,
    read_record,
)
from benchharness.analysis.results.study_results import check_has_target
from benchharness.errors import InputError
from benchharness.formats.documents import PathLike
from benchharness.hyperparameters.bounds import NonNegative, Positive
from benchharness.hyperparameters.values import convert
from benchharness.storage.files import check_writable
from benchharness.storage.lock import writer_lock
from benchharness.storage.trackers.protocol import TrackerName
from benchharness.studies.executors.jobs import Job, Plan
from benchharness.studies.executors.local import Executor, InProcess
from benchharness.studies.executors.ray_executor import OnRay
from benchharness.studies.history import History
from benchharness.studies.progress import PhaseProgress, StudyMonitor
from benchharness.studies.provenance.source import keep_source
from benchharness.studies.spec.fields import read_fields
from benchharness.studies.spec.study_file import Study, StudySource, read_study
from benchharness.training.options import with_lone_names_listed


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
    checked = read_fields(SweepOptions, with_lone_names_listed(options), "")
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
        return _prepare(study, directory, options, StudyMonitor(), resources).plan


def sweep(
    source: StudySource, directory: Path, options: SweepOptions, monitor: StudyMonitor
) -> Outcome:
    check_writable(directory)  # Before the trials are checked, which can take minutes.
    (index, count), crashed = options.shard_numbers, list[Job]()
    with contextlib.ExitStack() as resources:
        study, executor, plan, replan = _prepare(source, directory, options, monitor, resources)
        if options.phase == "retest":
            _check_tuning_ended(plan)
        resources.enter_context(writer_lock(directory, shared=bool(options.shard)))
        if options.shard:
            resources.enter_context(writer_lock(directory / ".shards" / f"{index}-of-{count}"))
        manifests.write_manifest(directory, plan.manifest)
        keep_source(directory, study, plan.code)
        workloads = {workload.name: workload for workload in plan.manifest.workloads}
        for phase in [options.phase] if options.phase else ["tune", "retest"]:
            progress = PhaseProgress(monitor, phase, count, retest_follows=not options.phase)
            tried: set[Path] = set()  # A crashed trial is retried by the next sweep, not this one.
            while True:
                jobs = [job for job in plan.jobs(phase) if job.shard(count) == index]
                left = [j for j in jobs if j.path not in tried and j.status() not in FINISHED]
                progress.planned(plan, jobs, left)
                for job in executor.run(left):
                    tried.add(job.path)
                    record = read_record(job.path)
                    if record.status == "crashed":
                        crashed.append(job)
                    progress.ended(job, record)
                    check_has_target(workloads[job.workload], record)
                if not (phase == "tune" and left and plan.has_rounds_left):
                    break
                plan = replan()
                manifests.write_manifest(directory, plan.manifest)
        is_partial = options.shard or options.phase == "tune"
        report = None if is_partial else write_report([directory])
        return Outcome(crashed, report, plan.has_rounds_left)


def _read(source: StudySource, options: SweepOptions, before: manifests.Manifest | None) -> Study:
    """The study over what is stored, with the sweep's trackers added to each workload's own."""
    study, workloads = read_study(source, before.settings if before else None), []
    for workload in study.workloads:
        trackers = (*workload.options.tracker, *options.tracker)
        tracked = dataclasses.replace(workload.options, tracker=trackers)
        workloads.append(dataclasses.replace(workload, options=tracked))
    return dataclasses.replace(study, workloads=workloads, redraws=before.redraws if before else 0)


class _Prepared(NamedTuple):
    study: Study
    executor: Executor
    plan: Plan
    """As far as it goes."""
    replan: Callable[[], Plan]
    """Plans the next round."""


def _prepare(
    source: StudySource,
    directory: Path,
    options: SweepOptions,
    monitor: StudyMonitor,
    resources: contextlib.ExitStack,
) -> _Prepared:
    before = _earlier_manifest(directory)
    study = _read(source, options, before)
    is_reported = before is not None and (directory / REPORT_FILE).exists()
    if options.confirm and not is_reported:
        raise InputError(f"{directory} has no report to confirm. Run the sweep without --confirm.")
    executor: Executor
    if options.executor == "ray":
        needs = options.cpus_per_trial or 1, options.gpus_per_trial
        executor = OnRay(options.ray_address, *needs, resources)
    else:
        executor = InProcess(monitor, resources)
    first = executor.plan(study, directory.absolute(), options.allow_code_change)
    history = History.of(study, first, before)
    if options.confirm and not history.is_confirming(first):
        history = history.confirmed(study)
        study = dataclasses.replace(study, redraws=study.redraws + 1)
        first = executor.plan(study, directory.absolute(), options.allow_code_change)

    def replan() -> Plan:
        return history.recorded_in(
            executor.plan(study, directory.absolute(), options.allow_code_change)
        )

    return _Prepared(study, executor, history.recorded_in(first), replan)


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
