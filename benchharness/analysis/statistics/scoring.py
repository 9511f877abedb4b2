"""Performance profiles and scores, as MLCommons' AlgoPerf defines them."""

import dataclasses
import math
import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from benchharness.analysis.results.study_results import Entry, Results, median_to_target
from benchharness.analysis.spreadsheets import Sheet, read_sheet
from benchharness.errors import InputError
from benchharness.formats.documents import MAX_VALUES

TAUS = np.linspace(1, 4, 100)
_TIME = re.compile(r"[\d.,]+(e[-+]?\d+)?|inf", re.IGNORECASE)
_TOTALS = ("total", "sum", "mean", "average", "score")


def profiles(times: pd.DataFrame) -> pd.DataFrame:
    """For each row of `times`, the share of its columns within each tau of the fastest row."""
    values = times.fillna(math.inf).to_numpy(float)
    best = values.min(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.where((values == best) & np.isfinite(values), 1, values / best)
    return pd.DataFrame((ratios[..., None] <= TAUS).mean(axis=1), times.index, TAUS)


def scores(times: pd.DataFrame) -> pd.Series:
    area = np.trapezoid(profiles(times).to_numpy(), TAUS) / (TAUS[-1] - TAUS[0])
    return pd.Series(area, times.index, name="score")


def study_times(results: Results, phase: str) -> pd.DataFrame:
    """Algorithms by workloads. Empty unless a workload has a target value."""
    return pd.DataFrame(
        {
            workload.plan.name: {
                entry.name: _time(entry, phase, "steps" if target.objective == "steps" else "time")
                for entry in workload.entries
            }
            for workload in results.workloads
            if (target := workload.plan.target).value is not None
        }
    )


def read_times(path: Path) -> pd.DataFrame:
    sheet = _names_first(read_sheet(path, max_cells=MAX_VALUES))
    _check_header(sheet)
    times: dict[str, list[float]] = {}
    for line, (name, *_) in sheet.rows.items():
        if not name or name in times:
            fault = f"{name} is there twice" if name else "the first cell must be a name"
            raise InputError(f"{path}, line {line}: {fault}.")
        if name.lower() in _TOTALS:
            raise InputError(f"{path}, line {line}: {name} would count as a submission. Delete it.")
        times[name] = [sheet.number(line, column) for column in range(1, len(sheet.header))]
        if any(time <= 0 for time in times[name]):
            raise InputError(f"{path}, line {line}: times must be above 0. Write inf for a miss.")
    if not times or len(sheet.header) < 2:
        raise InputError(f"{path} needs a header, and a row of times for each submission.")
    table = pd.DataFrame(list(times.values()), list(times), sheet.header[1:])
    for name, missing in table.isna().sum(axis=1).items():
        if missing:
            warnings.warn(
                f"{name} has no time on {missing} of {table.shape[1]} workloads, which count as "
                "misses.",
                stacklevel=1,
            )
    return table


def _names_first(sheet: Sheet) -> Sheet:
    """The column `submission` may stand anywhere. Before it, pandas may have put its index."""
    names = [name.lower() for name in sheet.header]
    first = names.index("submission") if "submission" in names else 0
    order = [first, *(i for i, name in enumerate(names) if name and i != first)]
    rows = {line: [cells[i] for i in order] for line, cells in sheet.rows.items()}
    return dataclasses.replace(sheet, header=[sheet.header[i] for i in order], rows=rows)


def _check_header(sheet: Sheet) -> None:
    corner, *workloads = sheet.header
    if corner.lower() not in ("", "submission"):
        if all(map(_TIME.fullmatch, workloads)):
            raise InputError(
                f"{sheet.path} begins with the times of {corner}. Put a header above them: "
                "submission, then the workloads' names."
            )
        if sheet.rows and all(_TIME.fullmatch(name) for name, *_ in sheet.rows.values()):
            raise InputError(
                f"{sheet.path}: the first column, {corner}, holds numbers. Give the column of "
                "the submissions' names the header submission."
            )
    if totals := [name for name in workloads if name.lower() in _TOTALS]:
        raise InputError(f"{sheet.path}: {totals[0]} would count as a workload. Delete the column.")


def _time(entry: Entry, phase: str, unit: str) -> float:
    if phase == "retest":
        return median_to_target(entry.retests, unit)
    fastest = [min(run.to_target(unit) for run in repeat.tuning) for repeat in entry.repeats]
    return float(np.median(fastest))
