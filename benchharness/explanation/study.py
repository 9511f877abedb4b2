"""Explains a study: replays one retest seed of each selected point."""

import collections
import fnmatch
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from benchharness.errors import InputError, TrainingDivergedError
from benchharness.explanation.replay import replay
from benchharness.formats.sheets import to_csv
from benchharness.plan.manifest import is_study, read_manifest
from benchharness.results.explanations import FOLDER, file_for, runs_to_explain
from benchharness.results.study_results import Run, load_results
from benchharness.storage.files import check_writable, write_atomically
from benchharness.storage.lock import writer_lock
from benchharness.training.workload.dataset_loading import reusing_datasets


def explain_study(
    directory: Path,
    data_dir: Path | None,
    allow_code_change: bool,
    on_start: Callable[[Run, int, int], None],
    workloads: Sequence[str] = (),
    num_repeats: int | None = None,
) -> None:
    """Skips the replays that an earlier call finished. Load the study's plugins first.

    Only `workloads`, which are names or patterns, and their first `num_repeats` are replayed.
    """
    if not is_study(directory):
        raise InputError(f"{directory} is not a study's directory: it has no study.json.")
    runs = list(runs_to_explain(load_results(directory, read_manifest(directory))))
    if not runs:
        raise InputError(f"{directory} has no finished retest to replay. Finish its sweep first.")
    runs = _first_repeats(_of_workloads(runs, workloads), num_repeats)
    check_writable(directory / FOLDER)
    with writer_lock(directory / FOLDER), reusing_datasets():
        left = [run for run in runs if not file_for(run).exists()]
        for number, run in enumerate(left, 1):
            on_start(run, number, len(left))
            # A replay saves no checkpoint, so the system's scratch space is enough.
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    table = replay(run.record, Path(scratch, "1"), data_dir, allow_code_change)
                except TrainingDivergedError:
                    warnings.warn(f"the replay of {run.record.path} diverged.")
                    continue
            write_atomically(file_for(run), to_csv(table))


def _of_workloads(runs: list[Run], patterns: Sequence[str]) -> list[Run]:
    names = list(dict.fromkeys(run.workload.name for run in runs))
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        # A name may have characters that mean something in a pattern.
        matches = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        if not matches:
            raise InputError(
                f"--workload={pattern} matches no workload with a finished retest. Those are: "
                f"{'; '.join(names)}."
            )
        chosen.update(matches)
    return [run for run in runs if run.workload.name in chosen]


def _first_repeats(runs: list[Run], count: int | None) -> list[Run]:
    searches = collections.defaultdict(list)
    for run in runs:
        searches[run.workload.name, run.algorithm].append(run)
    return [run for repeats in searches.values() for run in repeats[:count]]
