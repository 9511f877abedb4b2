"""Where `benchharness explain` keeps its measurements, and which trials they are of."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchharness.formats.sheets import read_results_sheet
from benchharness.results.study_results import Results, Run

FOLDER = "explain"
MISMATCH = "replay_mismatch"
"""The column with the largest relative difference between a replay's rows and the stored ones."""


def runs_to_explain(results: Results) -> Iterator[Run]:
    """For each selected point, its first retest that finished."""
    for workload in results.workloads:
        for entry in workload.entries:
            for repeat in entry.repeats:
                yield from [run for run in repeat.retests if run.status == "done"][:1]


def file_for(run: Run) -> Path:
    """Named after the trial, so that a study which now selects another point does not use it."""
    return _file_of(run.record.path)


def forget(trial: Path) -> None:
    """For a trial that is about to run, since a replay is of what its folder held before."""
    _file_of(trial).unlink(missing_ok=True)


def _file_of(trial: Path) -> Path:
    return trial.parents[3] / FOLDER / Path(*trial.parts[-3:]).with_suffix(".csv")


def read_explanations(results: Results) -> list[tuple[Run, pd.DataFrame]]:
    explained = (run for run in runs_to_explain(results) if file_for(run).is_file())
    sheets = ((run, read_results_sheet(file_for(run))) for run in explained)
    return [
        (run, pd.DataFrame({name: sheet.numbers(name) for name in sheet.columns}))
        for run, sheet in sheets
    ]
