"""Reads one trial's files. The trial may be finished, running, or written by init2winit."""

import contextlib
import dataclasses
import io
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from benchharness.errors import InputError
from benchharness.formats.files import read_bytes
from benchharness.formats.sheets import read_results_sheet
from benchharness.formats.text import MAX_BYTES
from benchharness.hyperparameters.bounds import Count
from benchharness.hyperparameters.merging import flatten
from benchharness.hyperparameters.values import convert, to_plain
from benchharness.storage.measurements import finished_text, whole_lines
from benchharness.storage.trial import READABLE_VERSIONS, TrialDirectory

CRASH_FILE = "crash.txt"
PLACEMENT_FILE = "placement.json"
FINISHED = ("done", "diverged", "pruned")
ENDED = (*FINISHED, "crashed")
_NO_REPORTS = pd.DataFrame()
_RERUN = "delete the trial's folder to run it again"
_METADATA_TYPES = {
    **dict.fromkeys(("global_step", "cores", "pack"), Count | None),
    **dict.fromkeys(("num_params", "optimizer_state_bytes"), Count),
    **dict.fromkeys(("stop_reason", "bridge"), str | None),
    **dict.fromkeys(("run_options", "devices"), dict),
    "versions": dict[str, str],
    "passes_per_step": dict[str, float | None] | None,
}
_OPTION_TYPES = {"eval_frequency": Count | None, "eval_steps": list[int], "data_dir": str | None}
_PLACEMENT_TYPES = {"host": str, "gpus": str, "began": float, "ended": float}


@dataclasses.dataclass(frozen=True)
class Record:
    path: Path
    status: str
    metadata: dict[str, Any]
    hparams: dict[str, Any]
    """Flattened, with dotted names."""
    reports: pd.DataFrame
    last_row: int = -1

    def last(self, column: str) -> float:
        has_value = column in self.reports and len(self.reports)
        return float(self.reports[column].iat[self.last_row]) if has_value else math.nan


def find_trials(root: Path) -> Iterator[Path]:
    """The trial directories at or below `root`; or `root`, if it is a file of measurements."""
    if root.is_file():
        yield root.parent if root.name == "measurements.csv" else root
    seen = set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        is_trial = {"meta_data.json", "measurements.csv", CRASH_FILE} & set(files)
        if is_trial and real not in seen:
            yield Path(folder)
        # Padded, so that worker 2 comes before worker 10.
        subfolders.sort(key=lambda name: name.zfill(20) if name.isdecimal() else name)
        if is_trial or real in seen:
            subfolders.clear()
        seen.add(real)


def read_status(path: Path) -> str:
    return status_in(path, read_json(TrialDirectory(path).metadata_file))


def read_record(path: Path) -> Record:
    if path.is_file():
        reports = _foreign_reports(path)
        return Record(path, "unknown", {}, {}, reports, _last_evaluation(reports))
    if not path.exists():
        return Record(path, "pending", {}, {}, _NO_REPORTS)
    directory = TrialDirectory(path)
    metadata = read_json(directory.metadata_file)
    if metadata.get("format_version", 1) not in READABLE_VERSIONS:
        directory.read_metadata()  # Refuses it, with advice.
    if is_own := "format_version" in metadata:
        metadata = _typed(metadata, _METADATA_TYPES, directory.metadata_file)
        if options := metadata.get("run_options"):
            metadata["run_options"] = _typed(options, _OPTION_TYPES, directory.metadata_file)
    hparams = flatten(to_plain(read_json(directory.hparams_file)))
    file, reports, status = directory.measurements_file, pd.DataFrame(), status_in(path, metadata)
    if file.is_file() and file.stat().st_size:
        reports = _own_reports(file, status) if is_own else _foreign_reports(file)
    if is_own and status == "done":
        _check_is_complete(directory, metadata, reports)
    hparams = {key: value for key, value in hparams.items() if value != {}}
    last_row = -1 if is_own else _last_evaluation(reports)
    return Record(path, status, metadata, hparams, reports, last_row)


class RecordCache:
    """`read_record`, which reads a finished trial only once."""

    def __init__(self) -> None:
        self._finished: dict[Path, Record] = {}

    def __call__(self, path: Path) -> Record:
        record = self._finished.get(path) or read_record(path)
        if record.status in FINISHED:
            self._finished[path] = record
        return record


def read_json(file: Path) -> dict[str, Any]:
    """Empty if the file is not written yet."""
    content = read_bytes(file, MAX_BYTES) if file.is_file() else b""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(content) if content.strip() else {}, dict):
            return parsed
    raise InputError(f"{file} is damaged: it does not hold a JSON object.")


def read_placement(trial: Path) -> dict[str, Any]:
    """Where and when a study ran the trial. Empty if that is not recorded."""
    file = trial / PLACEMENT_FILE
    placement = read_json(file)
    return placement and _typed(dict.fromkeys(_PLACEMENT_TYPES) | placement, _PLACEMENT_TYPES, file)


def _typed(content: dict[str, Any], types: Mapping[str, Any], file: Path) -> dict[str, Any]:
    """Checks the values that analysis computes with. Older trials lack some of them."""
    try:
        return content | {k: convert(content[k], types[k], k) for k in types if k in content}
    except InputError as error:
        raise InputError(
            f"{file} is damaged: {error} Restore it from a copy, or {_RERUN}."
        ) from None


def status_in(path: Path, metadata: dict[str, Any]) -> str:
    status = metadata.get("status")
    if status not in FINISHED and (path / CRASH_FILE).exists():
        return "crashed"
    if status is None:
        return "unknown" if TrialDirectory(path).measurements_file.exists() else "pending"
    return str(status).encode(errors="replace").decode()  # JSON allows half a surrogate pair.


def _own_reports(file: Path, status: str) -> pd.DataFrame:
    """Refuses a finished trial whose last row is cut short, or an earlier row would count."""
    text = finished_text(file, _RERUN) if status == "done" else whole_lines(file)
    if not text.strip():
        return pd.DataFrame()
    with contextlib.suppress(ValueError):
        # The copy merges columns of one dtype into one block. With fewer objects, garbage
        # collection is faster when thousands of trials are read.
        reports = pd.read_csv(io.StringIO(text), low_memory=False).copy()
        # pandas fills a short row with NaN, which would read as divergence.
        is_full = text.count(",") == (len(reports) + 1) * (len(reports.columns) - 1)
        if is_full and "global_step" in reports and all(k.kind in "if" for k in reports.dtypes):
            steps = reports["global_step"].to_numpy()
            if steps.dtype.kind == "i" and (steps[1:] > steps[:-1]).all():
                return reports
    reports = _rows_by_step(file).drop_duplicates(ignore_index=True)  # It has been edited.
    if len(repeated := reports["global_step"][reports["global_step"].duplicated()]):
        raise InputError(
            f"{file} has different rows for step {repeated.iat[0]}. Restore the file from a copy, "
            f"or {_RERUN}."
        )
    return reports


def _check_is_complete(
    directory: TrialDirectory, metadata: dict[str, Any], reports: pd.DataFrame
) -> None:
    """Refuses a finished trial that has lost or gained rows, which would change its result."""
    steps, last = set(reports.get("global_step", ())), metadata.get("global_step")
    if (
        last is not None
        and last not in steps
        and metadata.get("stop_reason") in ("target", "patience")
    ):
        # Resumed under a rule that it had already met, a trial stops between two reports.
        saved = read_json(directory.latest / f"ckpt_{last}" / "progress.json")
        last = saved.get("progress", {}).get("reported_step", last)
    if not steps:
        problem = "is missing or has no rows"
    elif last is None:
        return
    elif max(steps) != last:
        problem = f"ends at step {max(steps)}, not {last}"
    elif missing := _scheduled_steps(directory, metadata, last) - steps:
        problem = f"has no row for step {min(missing)}"
    else:
        return
    raise InputError(
        f"the trial {directory.path} has finished, but its measurements.csv {problem}. Restore "
        f"the file from a copy, or {_RERUN}."
    )


def _scheduled_steps(directory: TrialDirectory, metadata: dict[str, Any], last: int) -> set[int]:
    """The steps that must have a report. Outside a study, resuming may have changed them."""
    options = metadata.get("run_options", {})
    may_differ = metadata.get("preemption_count") and not (directory.path / PLACEMENT_FILE).exists()
    if may_differ or options.get("external_checkpoint_path"):
        return set()
    frequency = options.get("eval_frequency") or last + 1
    listed = (step for step in options.get("eval_steps", ()) if step <= last)
    return {*range(frequency, last + 1, frequency), *listed}


def _foreign_reports(file: Path) -> pd.DataFrame:
    """Merges the rows of each step, since AlgoPerf logs training and evaluation separately."""
    rows = _rows_by_step(file)
    if "preemption_count" in rows and rows["preemption_count"].dtype.kind in "if":
        # After a preemption, init2winit repeats steps. Training continued from the later rows.
        newest = rows.groupby("global_step")["preemption_count"].transform("max")
        rows = rows[~(rows["preemption_count"] < newest)]
    return rows.groupby("global_step", as_index=False).last()[list(rows.columns)]


def _last_evaluation(reports: pd.DataFrame) -> int:
    """Another program may go on logging its training after that row."""
    evaluated = reports.filter(like="/").notna().any(axis=1).to_numpy().nonzero()[0]
    return int(evaluated[-1]) if len(evaluated) else -1


def _rows_by_step(file: Path) -> pd.DataFrame:
    """The rows that have a step, from a file that any program or spreadsheet may have saved."""
    sheet = read_results_sheet(file)
    if "global_step" not in sheet.columns:
        raise InputError(f"{file} has no column global_step, so it holds no trial's measurements.")
    columns: dict[str, Any] = {}
    for name, cells in sheet.columns.items():
        try:
            columns[name] = sheet.numbers(name)
        except InputError:
            if name in ("global_step", "train_cost", "train_time") or "/" in name:
                raise
            columns[name] = [cell or None for cell in cells.tolist()]
    columns.pop("", None)  # The index that pandas writes.
    reports = pd.DataFrame(columns)
    reports = reports[reports["global_step"].abs() < 2**53].astype({"global_step": int})
    return reports.sort_values("global_step", kind="stable", ignore_index=True)


def read_curvature(record: Record) -> list[pd.DataFrame]:
    """The trial's reports, and what `benchharness hessian` added under the callback's names."""
    tables = [record.reports]
    for file in sorted(TrialDirectory(record.path).kept.glob("*/measurements.csv")):
        if (text := whole_lines(file)).strip():
            table = pd.read_csv(io.StringIO(text)).add_prefix(f"{file.parent.name}/")
            tables.append(table.rename(columns={f"{file.parent.name}/step": "global_step"}))
    return tables
