"""Counts all the tuning ever run in a study's directory, whether or not the plan still has it."""

import contextlib
import dataclasses
import math
import re
from pathlib import Path

from benchharness.errors import InputError
from benchharness.plan.manifest import FIRST_RETEST_SEED
from benchharness.results.records import read_json
from benchharness.results.study_results import Entry, Results, Run
from benchharness.storage.measurements import whole_lines
from benchharness.storage.trial import TrialDirectory

_TRIAL_FOLDER = re.compile(r"[\w-]+-(\d+)", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Spending:
    """The tuning of one algorithm on one workload. Dropped trials are no longer in the plan."""

    trials: int
    steps: int
    dropped_trials: int
    dropped_steps: int
    reuses_seeds: bool
    """Whether another point was retested earlier on one of the present retest seeds."""


Ledger = dict[tuple[str, str], Spending]
"""By the names of the workload and the algorithm."""


def read_ledger(results: Results) -> Ledger:
    seeds = {seed for repeat in results.manifest.retest_seeds for seed in repeat}
    return {
        (workload.plan.name, entry.name): _spending(
            results.directory / "trials" / workload.plan.folder / entry.search.folder, entry, seeds
        )
        for workload in results.workloads
        for entry in workload.entries
    }


def steps_trained(run: Run) -> int:
    """A pruned trial counts up to where it was pruned, which is the same on every executor."""
    if run.pruned_at is not None:
        return run.pruned_at
    reported = run.record.last("global_step")
    return run.record.metadata.get("global_step") or (0 if math.isnan(reported) else int(reported))


def _spending(folder: Path, entry: Entry, retest_seeds: set[int]) -> Spending:
    planned = {run.record.path.name for run in entry.runs}
    if entry.runs:  # In joined studies, each has its own directory.
        folder = entry.runs[0].record.path.parent
    others = {
        path: int(match[1])
        for path in (folder.iterdir() if folder.is_dir() else ())
        if path.name not in planned and (match := _TRIAL_FOLDER.fullmatch(path.name))
        if _has_started(TrialDirectory(path))
    }
    dropped = [_stored_steps(path) for path, seed in others.items() if seed < FIRST_RETEST_SEED]
    present = [steps_trained(run) for run in entry.tuning if run.status != "pending"]
    return Spending(
        trials=len(present) + len(dropped),
        steps=sum(present) + sum(dropped),
        dropped_trials=len(dropped),
        dropped_steps=sum(dropped),
        reuses_seeds=not retest_seeds.isdisjoint(others.values()),
    )


def _has_started(trial: TrialDirectory) -> bool:
    return trial.metadata_file.exists() or trial.measurements_file.exists()


def _stored_steps(path: Path) -> int:
    """No result rests on a dropped trial, so a damaged one counts with what can still be read."""
    trial = TrialDirectory(path)
    with contextlib.suppress(InputError, OSError):
        if type(steps := read_json(trial.metadata_file).get("global_step")) is int:
            return steps
    with contextlib.suppress(InputError, OSError, ValueError, IndexError, OverflowError):
        header, *_, last = whole_lines(trial.measurements_file).strip().splitlines()
        return int(float(last.split(",")[header.split(",").index("global_step")]))
    return 0
