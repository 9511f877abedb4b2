"""A study's trials as jobs."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchharness.analysis.results.manifest import Manifest, Point, Target, digest
from benchharness.analysis.results.records import read_record, read_status
from benchharness.analysis.results.study_results import load_results, pruned_at
from benchharness.registry.plugins import SourceFile
from benchharness.training.options import RunOptions


class Packing(NamedTuple):
    """Tuning trials with the same number of their `program` can share a pack."""

    program: int
    width: int


class PlannedTrial(NamedTuple):
    hparams: Mapping[str, Any]
    options: RunOptions
    packing: Packing | None


@dataclasses.dataclass(frozen=True)
class Job:
    workload: str
    algorithm: str
    path: Path
    target: Target
    point: Point
    hparams: Mapping[str, Any]
    options: RunOptions
    plugins: tuple[str, ...]
    packing: Packing | None = None
    spares_last_save: bool = False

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

        def is_hopeless(report: Mapping[str, Any]) -> bool:
            passed = [step for step in unchecked if step <= report["global_step"]]
            del unchecked[: len(passed)]
            return bool(passed) and self.is_pruned()

        return is_hopeless

    def status(self) -> str:
        return "pruned" if self.is_pruned() else read_status(self.path)


@dataclasses.dataclass(frozen=True)
class Plan:
    directory: Path
    manifest: Manifest
    plugins: tuple[str, ...]
    trials: Mapping[tuple[str, str], PlannedTrial]
    """By the workload's name and the point's id."""
    keeps_all_checkpoints: bool = True
    code: tuple[SourceFile, ...] = ()

    @property
    def has_rounds_left(self) -> bool:
        return any(s.open_repeats for w in self.manifest.workloads for s in w.searches)

    def jobs(self, phase: str) -> Iterator[Job]:
        """The jobs of a phase. The retest's are selected from the tuning results on the disk."""
        if phase == "tune":
            trials = [
                (workload, search, point, seed)
                for workload in self.manifest.workloads
                for search in workload.searches
                for points, seeds in zip(search.repeats, self.manifest.tuning_seeds, strict=True)
                for point, seed in zip(points, seeds, strict=False)
            ]
        else:
            trials = [
                (workload.plan, entry.search, _unpruned(run.point), run.seed)
                for workload in load_results(self.directory, self.manifest).workloads
                for entry in workload.entries
                for run in entry.retests
            ]
        for workload, search, point, seed in trials:
            hparams, options, packing = self.trials[workload.name, point.id]
            path = self.directory / workload.trial_folder(search, point, seed)
            about = workload.name, search.algorithm, path, workload.target, point
            job = Job(*about, {**hparams, "rng_seed": seed}, options, self.plugins)
            if phase == "tune":
                spares = not self.keeps_all_checkpoints
                job = dataclasses.replace(job, packing=packing, spares_last_save=spares)
            yield job


def _unpruned(point: Point) -> Point:
    return dataclasses.replace(point, pruning_limits=())


def batches(jobs: Sequence[Job]) -> list[list[Job]]:
    """The jobs in lists that run together: the lanes of a pack, or one job."""
    found: list[list[Job]] = []
    filling: dict[Packing | None, list[Job]] = {}
    for job in jobs:
        if job.packing is None or len(filling.get(job.packing, ())) % job.packing.width == 0:
            found.append([])
            filling[job.packing] = found[-1]
        filling[job.packing].append(job)
    return found
