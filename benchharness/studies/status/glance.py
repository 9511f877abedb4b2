"""Reads just enough of a study's trials to say how far it is. Reading them whole is slow."""

import functools
import math
from pathlib import Path

import numpy as np
import pandas as pd

from benchharness.errors import InputError
from benchharness.plan.manifest import is_study, read_manifest
from benchharness.results.records import Record, read_json, status_in
from benchharness.results.study_results import Results, load_results
from benchharness.storage.measurements import whole_lines
from benchharness.storage.trial import TrialDirectory

_NO_REPORTS = pd.DataFrame()


def glance_at(directory: Path) -> Results:
    """The records have no hparams, and only the columns and rows that selection uses."""
    if not is_study(directory):
        raise InputError(f"{directory} is no study's directory, or its plan is not written yet.")
    manifest = read_manifest(directory)
    targets = [workload.target for workload in manifest.workloads]
    columns = pd.Index(
        [*dict.fromkeys(["global_step", "train_time", *(t.metric for t in targets)])]
    )
    needs_all_rows = manifest.prune or any(target.objective != "final" for target in targets)

    @functools.cache
    def read(path: Path) -> Record:
        trial = TrialDirectory(path)
        metadata = read_json(trial.metadata_file)
        status, reports = status_in(path, metadata), _NO_REPORTS
        if status != "pending" and trial.measurements_file.exists():
            header, *rows = whole_lines(trial.measurements_file).splitlines() or [""]
            reports = _frame(header, rows if needs_all_rows else rows[-1:], columns)
        return Record(path, status, metadata, {}, reports)

    return load_results(directory, manifest, read)


def _frame(header: str, rows: list[str], columns: pd.Index) -> pd.DataFrame:
    names = header.split(",")
    places = [names.index(name) if name in names else None for name in columns.tolist()]
    last = max((place for place in places if place is not None), default=0)
    cells = (row.split(",", last + 1) for row in rows)
    values = [[_number(row, place) for place in places] for row in cells]
    return pd.DataFrame(np.array(values).reshape(len(rows), len(columns)), columns=columns)


def _number(row: list[str], place: int | None) -> float:
    try:
        return math.nan if place is None else float(row[place])
    except (ValueError, IndexError):  # The report says what is wrong with the file.
        return math.nan
