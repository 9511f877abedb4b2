"""Performance profiles and scores, as MLCommons' AlgoPerf defines them."""

import math
import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from benchharness.errors import InputError
from benchharness.formats.documents import MAX_VALUES
from benchharness.formats.sheets import Sheet, column_key, read_results_sheet
from benchharness.results.study_results import Entry, Results, median_to_target

TAUS = np.linspace(1, 4, 100)
_TIME = re.compile(r"[\d.,]+(e[-+]?\d+)?|inf", re.IGNORECASE)
_TOTALS = ("total", "sum", "mean", "average", "score")
_BOOKKEEPING = re.compile(
    r"((rng|random|overall|final|total|mean|avg|geometric|num|n|run|trial|submission)_?)?"
    r"(total|sum|mean|geomean|median|average|avg|score|std|min|max|seed|rank|ranking|place"
    r"|position|id|index|idx|no|number|#|row|run|trial|study|repeat|version|year|date|gpu|step"
    r"|time|lr|learning_rate|batch_size|unnamed:_\d+)s?(_(id|no|number))?\.?"
)
_REMARKS = re.compile(r"(note|remark|comment|description)s?")
_MISS = re.compile(
    r"(na|nan|null|none|dnf|oom|inf|infinity|never)$"
    r"|abort|error|miss|fail|crash|diverge|timed?.?out|not ",
    re.IGNORECASE,
)
_MIN_ROWS_TO_NUMBER = 4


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
            if not workload.plan.is_baseline_only
        }
    )


def read_times(path: Path) -> pd.DataFrame:
    """Submissions by workloads, from a delimited file."""
    sheet = read_results_sheet(path, max_cells=MAX_VALUES)
    # The names are in the column `submission`, or else in the first.
    corner = min(sheet.columns, key=lambda column: column.lower() != "submission")
    workloads = [column for column in sheet.columns if column not in ("", corner)]
    workloads = [column for column in workloads if not _has_remarks(sheet, column)] or workloads
    _check_header(sheet, corner, workloads)
    if not sheet.lines or not workloads:
        raise InputError(f"{path} needs a header, and a row of times for each submission.")
    table = pd.DataFrame({w: sheet.numbers(w) for w in workloads}, list(sheet.columns[corner]))
    for wrong, fault in (
        (table.index == "", "the first cell must be a name"),
        (table.index.duplicated(), "{} is there twice"),
        (table.index.str.lower().isin(_TOTALS), "{} would count as a submission. Delete it"),
        ((table.to_numpy() <= 0).any(axis=1), "times must be above 0. Write inf for a miss"),
    ):
        if wrong.any():
            row = wrong.argmax()
            raise InputError(f"{path}, line {sheet.lines[row]}: {fault.format(table.index[row])}.")
    for name, missing in table.isna().sum(axis=1).items():
        if missing:
            warnings.warn(
                f"{name} has no time on {missing} of {table.shape[1]} workloads, which count as "
                "misses."
            )
    return table


def _check_header(sheet: Sheet, corner: str, workloads: list[str]) -> None:
    if corner.lower() not in ("", "submission"):
        if all(map(_TIME.fullmatch, workloads)):
            raise InputError(
                f"{sheet.path} begins with the times of {corner}. Put a header above them: "
                "submission, then the workloads' names."
            )
        if sheet.lines and all(map(_TIME.fullmatch, sheet.columns[corner])):
            raise InputError(
                f"{sheet.path}: the first column, {corner}, holds numbers. Give the column of "
                "the submissions' names the header submission."
            )
    for name in workloads:
        if _BOOKKEEPING.fullmatch(column_key(name)):
            cause = "Delete the column, or rename it if it is one."
        elif _numbers_the_rows(sheet.columns[name]):
            cause = (
                "It numbers or ranks the rows, so delete it. If these are times, write 1 as 1.0."
            )
        else:
            continue
        raise InputError(f"{sheet.path}: {name} would count as a workload. {cause}")


def _has_remarks(sheet: Sheet, column: str) -> bool:
    """Whether it has words, and nothing that could be a time or stand for a miss."""
    cells = sheet.columns[column]
    if _REMARKS.fullmatch(column_key(column)):
        return True
    if any(re.match(r"\W*\d", cell) for cell in cells) or all(re.search(r"\d", c) for c in cells):
        return False
    return any(re.search(r"\w\w", cell) and not _MISS.match(cell) for cell in cells)


def _numbers_the_rows(cells: np.ndarray) -> bool:
    numbers = {str(number) for number in range(1, len(cells) + 1)}
    return len(cells) >= _MIN_ROWS_TO_NUMBER and set(cells) == numbers


def _time(entry: Entry, phase: str, unit: str) -> float:
    if phase == "retest":
        return median_to_target(entry.retests, unit, entry.num_lost)
    fastest = [min(run.to_target(unit) for run in repeat.tuning) for repeat in entry.repeats]
    return float(np.median(fastest))
