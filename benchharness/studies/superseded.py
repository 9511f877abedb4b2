"""Retests that ran under other code than the study now has, and so run again."""

import contextlib
from pathlib import Path

from benchharness.results.records import FINISHED
from benchharness.storage.buckets import folders
from benchharness.storage.trial import TrialDirectory
from benchharness.studies.executors.host import Host
from benchharness.studies.executors.jobs import Plan
from benchharness.studies.executors.protocol import Executor

FOLDER = "superseded"


def superseded_retests(plan: Plan, executor: Executor) -> dict[Path, Path]:
    """Where each must move. None do if the study has ended, and no retest is mixed."""
    old: dict[Path, Path] = {}
    is_mixed = False
    for workload in plan.manifest.workloads:
        for search in workload.with_tuning:
            specs, codes = plan.specs[workload.name, search.algorithm], set()
            for points, seeds in zip(search.repeats, plan.manifest.retest_seeds, strict=True):
                for point, seed in ((point, seed) for point in points for seed in seeds):
                    path = plan.directory / workload.trial_folder(search, point, seed)
                    if TrialDirectory(path).is_used():
                        engine = plan.engines[workload.name]
                        code = executor.call(Host.ask, engine, "former_code", path, specs[point.id])
                        codes.add(code)
                        old |= {path: _new_place(path, plan.directory)} if code else {}
            is_mixed |= len(codes) > 1
    return old if old and (is_mixed or not has_ended(plan)) else {}


def has_ended(plan: Plan) -> bool:
    jobs = (job for phase in ("tune", "retest") for job in plan.jobs(phase))
    return not plan.has_rounds_left and all(job.status() in FINISHED for job in jobs)


def set_aside(moves: dict[Path, Path]) -> None:
    """A bucket gets the plan before the moves, and the moves before any new trial."""
    first = next(iter(moves))
    folders.flush(first)
    for path, place in moves.items():
        folders.fetch(path)
        place.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # Another shard may be first.
            if not place.exists():
                path.rename(place)
    folders.flush(first)


def _new_place(path: Path, directory: Path) -> Path:
    """The same for every shard, and another if this retest is superseded again."""
    written = TrialDirectory(path).hparams_file.stat().st_mtime_ns
    return directory / FOLDER / f"{path.relative_to(directory / 'trials')}-{written}"
