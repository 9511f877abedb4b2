"""The user's own table: one column is the target, and the others are features."""

import warnings
from typing import Literal

import numpy as np

from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.splits import Arrays, hold_out_tenths
from benchharness.datasets.tabular.cells import column_key, folded, is_missing
from benchharness.datasets.tabular.sheets import find_column
from benchharness.datasets.tabular.table_files import TEXT, Table, read_table
from benchharness.errors import InputError
from benchharness.formats.numbers import DecimalMark
from benchharness.registry import datasets

_MAX_CATEGORIES = 1000


@datasets.register("table")
def table(
    location: Location,
    *,
    target_column: str,
    task: Literal["classification", "regression"] = "classification",
    ignore_columns: tuple[str, ...] = (),
    standardize: bool = True,
    decimal_mark: DecimalMark | None = None,
) -> Dataset:
    """A CSV, Parquet or .npz file. Text becomes one-hot, and a missing number the mean."""
    path = location.existing("table", "a CSV, Parquet or .npz file")
    if column_key(target_column) in map(column_key, ignore_columns):
        raise InputError(f"{target_column} is the target_column. Take it out of ignore_columns.")
    source = read_table(path, target_column, ignore_columns, decimal_mark)
    target = find_column(list(source.columns), target_column, path, "target_column")
    names = sorted(source.columns, key=column_key)  # So that the file's order does not matter.
    if not len(source.columns[target]):
        raise InputError(f"{path} has no rows.")
    features = [_feature(source, n) for n in names if n != target and source.columns[n].size]
    if not features:
        raise InputError(f"{path} has no features beside {target}.")
    # A lone array keeps its shape, so that images stay images.
    flat = (feature.reshape(len(feature), -1) for feature in features)
    inputs = features[0] if len(features) == 1 else np.concatenate(list(flat), axis=1)
    classify = task == "classification"
    targets = _classes(source, target) if classify else _values(source, target)

    parts = hold_out_tenths({"train": Arrays(np.arange(len(targets)), targets)})
    rows = {name: part.read(np.arange(len(part)), None)["inputs"] for name, part in parts.items()}
    inputs = _scaled(inputs, rows["train"], standardize)
    spec = DataSpec(
        input_shape=inputs.shape[1:],
        output_shape=(int(targets.max()) + 1 if classify else targets.shape[1],),
        target_kind="classes" if classify else "values",
    )
    return Dataset(spec, {name: Arrays(inputs[r], targets[r]) for name, r in rows.items()})


def _feature(source: Table, name: str) -> np.ndarray:
    column = source.columns[name]
    if column.dtype == TEXT:
        codes = _codes(source, name, "List it in ignore_columns.")
        return np.eye(codes.max() + 1, dtype=np.float32)[codes]
    _refuse(source, name, np.abs(column) > np.finfo(np.float32).max, "is too large")
    if missing := np.isnan(column).sum():
        message = f"{name} in {source.path} lacks {missing} values. They become the mean."
        warnings.warn(message, stacklevel=1)
    return column[:, None] if column.ndim == 1 else column


def _classes(source: Table, name: str) -> np.ndarray:
    column = source.columns[name]
    advice = "For real values, use --hparam_file=table_regression."
    if column.size != len(column):
        raise InputError(f"{name} in {source.path} has several values a row. {advice}")
    is_text = column.dtype == TEXT
    _refuse(source, name, column == "" if is_text else np.isnan(column), "is missing")
    if not is_text:
        _refuse(source, name, column != np.round(column), f"is not a class. {advice[:-1]}")
    codes = _codes(source, name, advice)
    if not codes.any():
        raise InputError(f"{name} in {source.path} has only the class {column[0]}.")
    if (
        is_text
        and (row := next((i for i, c in enumerate(column) if is_missing(c)), None)) is not None
    ):
        warnings.warn(
            f"{source.place(row, name)}: {column[row]} counts as a class. If it stands for an "
            "unknown one, remove those rows.",
            stacklevel=1,
        )
    if (alone := np.bincount(codes)[codes] == 1).any():
        row = int(alone.argmax())
        message = (
            f"{source.place(row, name)}: no other row has the class {column[row]}. Is it a slip?"
        )
        warnings.warn(message, stacklevel=1)
    return codes


def _values(source: Table, name: str) -> np.ndarray:
    column = source.columns[name]
    if column.dtype == TEXT:
        raise InputError(f"{source.place(0, name)}: regression needs numbers, not text.")
    _refuse(source, name, ~(np.abs(column) <= np.finfo(np.float32).max), "is missing or infinite")
    return column.reshape(len(column), -1).astype(np.float32)


def _codes(source: Table, name: str, advice: str) -> np.ndarray:
    """Numbered by first appearance, so that renaming the values changes nothing."""
    column = source.columns[name].ravel()
    values = np.array(list(map(folded, column)), TEXT) if column.dtype == TEXT else column
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    if len(first) > min(_MAX_CATEGORIES, max(len(column) // 2, 10)):
        raise InputError(
            f"{name} in {source.path} has {len(first)} different values in {len(column)} rows, "
            f"too many for categories. {advice}"
        )
    return np.argsort(np.argsort(first))[inverse].astype(np.int32)


def _refuse(source: Table, name: str, wrong: np.ndarray, cause: str) -> None:
    if wrong.any():
        raise InputError(f"{source.place(int(np.argwhere(wrong)[0, 0]), name)}: the value {cause}.")


def _scaled(inputs: np.ndarray, train_rows: np.ndarray, standardize: bool) -> np.ndarray:
    """By the training rows' statistics: of each column, or for images, of each channel."""
    known = np.ma.masked_invalid(inputs[train_rows].reshape(-1, inputs.shape[-1]))
    mean, deviation = known.mean(0, np.float64).filled(0), known.std(0, np.float64).filled(1)
    inputs = np.where(np.isnan(inputs), mean, inputs)
    if standardize:
        inputs = (inputs - mean) / np.where(deviation > 1e-9 * np.abs(mean), deviation, 1)
    return inputs.astype(np.float32)
