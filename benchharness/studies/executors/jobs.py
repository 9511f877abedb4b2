"""A study's trials as jobs."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchharness.engines.protocol import Preferences
from benchharness.plan.entries import Workload
from benchharness.plan.identity import Packing, TrialSpec
from benchharness.plan.manifest import Manifest, Point, Search, Target, WorkloadPlan, digest
from benchharness.registry.plugins import SourceFile
from benchharness.results.records import Record, read_record, read_status
from benchharness.results.study_results import load_results, pruned_at


class EngineRequest(NamedTuple):
    """All that another process needs to build a workload's engine."""

    workload: Workload
    preferences: Preferences
    plugins: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Job:
    engine: EngineRequest
    algorithm: str
    path: Path
    point: Point
    spec: TrialSpec
    skip_final_checkpoint: bool = False

    @property
    def workload(self) -> str:
        return self.engine.workload.name

    @property
    def target(self) -> Target:
        return self.engine.workload.target

    @property
    def hparams(self) -> Mapping[str, Any]:
        return self.spec.hparams

    def shard(self, count: int) -> int:
        """Hashes the trial's path, so its shard does not depend on which trials are left."""
        return int(digest(self.path.parts[-3:]), 16) % count

    def is_pruned(self) -> bool:
        """Decided from the reports alone, so a kill cannot come between them and the decision."""
        if not self.point.pruning_limits:
            return False
        return pruned_at(self.target, self.point, read_record(self.path).reports) is not None

    def pruner(self) -> Callable[[Mapping[str, Any]], bool]:
        """`is_pruned` after each report, which reads the files only when a limit is passed."""
        unchecked = [step for step, _ in self.point.pruning_limits]

        def should_stop(report: Mapping[str, Any]) -> bool:
            passed = [step for step in unchecked if step <= report["global_step"]]
            del unchecked[: len(passed)]
            return bool(passed) and self.is_pruned()

        return should_stop

    def status(self) -> str:
        return "pruned" if self.is_pruned() else read_status(self.path)


@dataclasses.dataclass(frozen=True)
class Plan:
    directory: Path
    manifest: Manifest
    engines: Mapping[str, EngineRequest]
    """By the workload's name."""
    specs: Mapping[tuple[str, str], Mapping[str, TrialSpec]]
    """By the names of the workload and the algorithm, and then by the point's id."""
    keeps_all_checkpoints: bool = True
    code: tuple[SourceFile, ...] = ()
    awaits_retests: bool = False
    """Whether their results may add budgets or repeats."""
    read: Callable[[Path], Record] = read_record

    @property
    def has_open_searches(self) -> bool:
        return any(s.open_repeats for w in self.manifest.workloads for s in w.all_searches)

    @property
    def has_rounds_left(self) -> bool:
        return self.awaits_retests or self.has_open_searches

    def jobs(self, phase: str) -> Iterator[Job]:
        """The jobs of a phase. The retest's are selected from the tuning results on the disk."""
        paths = set()  # With one seed for a search, a point that is tried again is the same trial.
        for workload, search, point, path, seed in self._trials(phase):
            if path in paths:
                continue
            paths.add(path)
            skips = bool(phase == "tune" or search.origin) and not self.keeps_all_checkpoints
            spec = self.specs[workload.name, search.algorithm][point.id].with_seed(seed)
            if phase == "retest":  # It runs alone, so that its times are those of `train`.
                spec = dataclasses.replace(spec, packing=None)
            yield Job(self.engines[workload.name], search.algorithm, path, point, spec, skips)

    def _trials(self, phase: str) -> Iterator[tuple[WorkloadPlan, Search, Point, Path, int]]:
        if phase == "retest":
            results = load_results(self.directory, self.manifest, self.read).workloads
            entries = [entry for workload in results for entry in workload.entries]
            entries += [entry for workload in results for entry in workload.follow_ups]
            for entry in entries:
                for run in entry.retests:
                    yield (
                        run.workload,
                        entry.search,
                        _unpruned(run.point),
                        run.record.path,
                        run.seed,
                    )
            return
        for workload in self.manifest.workloads:
            for search in workload.with_tuning:
                for points, seeds in zip(search.repeats, self.manifest.tuning_seeds, strict=True):
                    for point, seed in zip(points, seeds, strict=False):
                        path = self.directory / workload.trial_folder(search, point, seed)
                        yield workload, search, point, path, seed


def _unpruned(point: Point) -> Point:
    return dataclasses.replace(point, pruning_limits=())


def batches(jobs: Sequence[Job]) -> list[list[Job]]:
    """The jobs in lists that run together: the lanes of a pack, or one job."""
    found: list[list[Job]] = []
    filling: dict[Packing | None, list[Job]] = {}
    for job in jobs:
        packing = job.spec.packing
        if packing is None or len(filling.get(packing, ())) % packing.width == 0:
            found.append([])
            filling[packing] = found[-1]
        filling[packing].append(job)
    return found
