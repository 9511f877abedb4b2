"""A study over what its directory has stored."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

from benchharness.analysis.report.writing import REPORT_FILE, was_reported
from benchharness.engines.protocol import Tensors
from benchharness.engines.table import engine_named
from benchharness.errors import InputError
from benchharness.plan.entries import Workload
from benchharness.plan.identity import DataSizes
from benchharness.plan.manifest import FILE_NAME, Manifest, is_study, read_manifest, write_manifest
from benchharness.studies.executors.host import Host
from benchharness.studies.executors.jobs import EngineRequest, Plan
from benchharness.studies.executors.local import InProcess
from benchharness.studies.executors.protocol import Executor
from benchharness.studies.executors.ray_executor import OnRay
from benchharness.studies.executors.side_by_side import SideBySide, shares
from benchharness.studies.executors.slurm.executor import OnSlurm
from benchharness.studies.history import History, check_is_same_study
from benchharness.studies.options import SweepOptions
from benchharness.studies.planning.planner import Planner
from benchharness.studies.progress import StudyMonitor
from benchharness.studies.provenance.source import keep_source
from benchharness.studies.reuse import Library
from benchharness.studies.spec.study_file import Study, StudySource, read_study
from benchharness.studies.superseded import set_aside, superseded_retests


def connect(
    study: Study,
    directory: Path,
    options: SweepOptions,
    monitor: StudyMonitor,
    resources: contextlib.ExitStack,
) -> Executor:
    if options.executor == "slurm":
        return OnSlurm(directory, options, monitor, resources)
    if options.executor == "ray":
        needs = options.cpus_per_trial or 1, options.gpus_per_trial
        return OnRay(options.ray_address, *needs, resources)
    host = Host(monitor, monitor.owns_process, resources)
    if any(engine_named(workload.engine).runs_commands for workload in study.workloads):
        is_timed = any(workload.target.objective == "time" for workload in study.workloads)
        own = shares(options.cpus_per_trial, options.gpus_per_trial, is_timed)
        return SideBySide(host, own, resources)
    for name in ("cpus_per_trial", "gpus_per_trial"):
        if getattr(options, name) is not None:
            raise InputError(f"{name} needs --executor=ray or slurm, or a workload with a command.")
    return InProcess(host)


class Course:
    """It has the executor that checks and runs the trials. Only `begin` writes."""

    def __init__(
        self,
        source: StudySource,
        directory: Path,
        options: SweepOptions,
        get_executor: Callable[[Study], Executor],
    ) -> None:
        before = _earlier_manifest(directory)
        stored = before.settings if before else None
        study = read_study(source, stored, **options.study_keys)
        if options.confirm and not (before and was_reported(directory)):
            raise InputError(f"{directory} has no report to confirm. Run it without --confirm.")
        self.executor, directory = get_executor(study), directory.absolute()
        if any(workload.cell and workload.cell.data for workload in study.workloads):
            measure = functools.partial(_data_sizes, self.executor, study)
            study = read_study(source, stored, measure, **options.study_keys)
        self.library = Library([*study.reuse, *options.reuse])
        preferences = dataclasses.replace(
            study.preferences, trackers=options.tracker, allow_code_change=options.allow_code_change
        )
        study = dataclasses.replace(study, preferences=preferences)
        if before:
            study = dataclasses.replace(
                study, confirmations=before.confirmations, redraws=before.redraws
            )
        self._planner = Planner(study, directory, before, self.executor)
        first = self._planner.plan()
        check_is_same_study(before, first)
        self._history = History.of(first, before)
        if options.confirm and not self._history.is_confirming(first):
            self._history = self._history.confirmed()
            study = dataclasses.replace(
                study, confirmations=study.confirmations + 1, redraws=study.redraws + 1
            )
            self._planner = Planner(study, directory, before, self.executor)
        self.study, self._directory, self._before = study, directory, before
        self._superseded = superseded_retests(self.plan(), self.executor) if before else {}
        if self._superseded and was_reported(directory):
            self._history = self._history.with_edit("the code changed, and its retests ran again")

    def begin(self) -> Plan:
        """Writes the plan. The caller holds the directory's lock."""
        if self._superseded:
            write_manifest(self._directory, self.plan().manifest)  # It records the edit.
            set_aside(self._superseded)
            self._planner = Planner(self.study, self._directory, self._before, self.executor)
        plan = self.plan()
        write_manifest(self._directory, plan.manifest)
        keep_source(self._directory, self.study, plan.code)
        return plan

    def tensors(self) -> list[Tensors]:
        """Of each model whose roles a script was asked for."""
        first = {w.key: w.name for w in reversed(self.study.workloads)}.values()
        requests = map(self._planner.plan().engines.get, reversed(first))
        return [*filter(None, (self.executor.call(Host.ask, own, "tensors") for own in requests))]

    def plan(self) -> Plan:
        """As far as the finished trials allow."""
        return self._history.recorded_in(self._planner.plan())


def _data_sizes(executor: Executor, study: Study, workload: Workload) -> DataSizes:
    request = EngineRequest(workload, study.preferences, study.plugins)
    return executor.call(Host.ask, request, "data_sizes")


def _earlier_manifest(directory: Path) -> Manifest | None:
    """None for a new study. Refuses a directory with other files that it would overwrite."""
    if is_study(directory):
        return read_manifest(directory)
    taken = [FILE_NAME, "meta_data.json"]
    if not (directory / "trials").is_dir():
        taken += [REPORT_FILE, "summary.csv", "comparisons.csv", "trials.csv", "scores.csv"]
    for name in taken:
        # Check again, since another shard may just have started the study.
        if (directory / name).exists() and not is_study(directory):
            raise InputError(f"{directory} has a {name} that is no study's. Use another directory.")
    return None
