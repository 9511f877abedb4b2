"""The user's own table, from CSV, Parquet or .npz: one target column, and features."""

import dataclasses
import itertools
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Literal

import numpy as np

from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.split_names import describe_origin
from benchharness.datasets.core.splits import Arrays, hold_out_tenths, stratified_tenths
from benchharness.datasets.tabular.cells import is_missing
from benchharness.datasets.tabular.features import input_matrix
from benchharness.datasets.tabular.summary_rows import check_no_summary_rows
from benchharness.datasets.tabular.text_columns import (
    WAYS_OUT,
    category_names,
    check_holds_categories,
)
from benchharness.datasets.tabular.typed_files import (
    TEXT,
    as_floats_or_text,
    read_npz,
    read_parquet,
)
from benchharness.errors import InputError
from benchharness.formats.files import reading
from benchharness.formats.numbers import (
    DecimalMark,
    are_ambiguous,
    evident_mark,
    is_number,
    parse_numbers,
)
from benchharness.formats.sheets import Sheet, column_key, read_data_sheet
from benchharness.registry import datasets

_MAX_CATEGORIES = 1000
_DECORATED_NUMBER = re.compile(r"\W*\d[\d.,'\s]*+(?:\W*|[A-Z]{3})|[A-Z]{3}\s[\d.,]+")


@datasets.register("table")
def table(
    location: Location,
    *,
    target_column: str,
    task: Literal["classification", "regression"] = "classification",
    ignore_columns: tuple[str, ...] = (),
    standardize: bool = True,
    decimal_mark: DecimalMark | None = None,
    categorical_columns: tuple[str, ...] = (),
    case_sensitive: bool | None = None,
    has_header: bool | None = None,
    stratify: bool = False,
) -> Dataset:
    """A CSV, Parquet or .npz file. Text becomes one-hot, and a missing number the mean."""
    path = location.existing("table", "a CSV, Parquet or .npz file")
    classify = task == "classification"
    if column_key(target_column) in map(column_key, ignore_columns):
        raise InputError(f"{target_column} is the target_column. Take it out of ignore_columns.")
    if stratify and not classify:
        raise InputError("stratify needs classes, but the task is regression.")
    sheet = _read_sheet(path, target_column, has_header)
    categorical = {sheet.find(name, "categorical_columns") for name in categorical_columns}
    ignored = [
        sheet.columns.pop(n) for n in {sheet.find(n, "ignore_columns") for n in ignore_columns}
    ]
    target = sheet.find(target_column, "target_column")
    if not len(sheet.columns[target]):
        raise InputError(f"{path} has no rows.")
    sheet = _with_types(sheet, categorical, decimal_mark)
    names = sorted(sheet.columns, key=column_key)  # So that the file's order does not matter.
    names = [name for name in names if name != target and sheet.columns[name].size]
    if not names:
        raise InputError(f"{path} has no features beside {target}.")
    features = [_feature(sheet, name, case_sensitive) for name in names]
    check_no_summary_rows(sheet, ignored)
    targets = _classes(sheet, target, case_sensitive) if classify else _values(sheet, target)

    rows = stratified_tenths(targets) if stratify else _random_tenths(targets)
    rows = {name: rows[name] for name in ("train", "valid", "test")}
    inputs = input_matrix(
        features, np.concatenate([*rows.values()]), len(rows["train"]), standardize
    )
    parts = np.split(inputs, np.cumsum([len(rows["train"]), len(rows["valid"])]))
    spec = DataSpec(
        input_shape=inputs.shape[1:],
        output_shape=(int(targets.max()) + 1 if classify else targets.shape[1],),
        target_kind="classes" if classify else "values",
    )
    splits = {name: Arrays(x, targets[rows[name]]) for name, x in zip(rows, parts, strict=True)}
    return Dataset(spec, splits, origin=describe_origin({"train": path}, ["valid", "test"]))


def _random_tenths(targets: np.ndarray) -> dict[str, np.ndarray]:
    parts = hold_out_tenths({"train": Arrays(np.arange(len(targets)), targets)})
    return {name: part.read(np.arange(len(part)), None)["inputs"] for name, part in parts.items()}


def _feature(sheet: Sheet, name: str, case_sensitive: bool | None) -> np.ndarray:
    """Floats, or the integer codes of categories."""
    column = sheet.columns[name]
    if column.dtype == TEXT:
        return _codes(sheet, name, case_sensitive, "List it in ignore_columns.")
    sheet.refuse(name, np.abs(column) > np.finfo(np.float32).max, "the value is too large.")
    if missing := np.isnan(column).sum():
        message = f"{name} in {sheet.path} lacks {missing} values. They become the mean."
        warnings.warn(message, stacklevel=1)
    return column[:, None] if column.ndim == 1 else column


def _classes(sheet: Sheet, name: str, case_sensitive: bool | None) -> np.ndarray:
    column = sheet.columns[name]
    advice = "For real values, use --hparam_file=table_regression."
    if column.size != len(column):
        raise InputError(f"{name} in {sheet.path} has several values a row. {advice}")
    is_text = column.dtype == TEXT
    sheet.refuse(name, column == "" if is_text else np.isnan(column), "the value is missing.")
    if not is_text:
        sheet.refuse(name, column != np.round(column), f"the value is not a class. {advice}")
    codes = _codes(sheet, name, case_sensitive, advice)
    if not codes.any():
        raise InputError(f"{name} in {sheet.path} has only the class {column[0]}.")
    if is_text:
        advice = "counts as a class. If it stands for an unknown one, remove those rows."
        sheet.warn(name, np.vectorize(is_missing)(column), "{cell} " + advice)
    is_alone = np.bincount(codes)[codes] == 1
    sheet.warn(name, is_alone, "no other row has the class {cell}. Is it a slip?")
    return codes


def _values(sheet: Sheet, name: str) -> np.ndarray:
    column = sheet.columns[name]
    if column.dtype == TEXT:
        raise InputError(f"{sheet.place(0, name)}: regression needs numbers, not text.")
    sheet.refuse(
        name, ~(np.abs(column) <= np.finfo(np.float32).max), "the value is missing or infinite."
    )
    return column.reshape(len(column), -1).astype(np.float32)


def _codes(sheet: Sheet, name: str, case_sensitive: bool | None, advice: str) -> np.ndarray:
    """Numbers the values by first appearance, so that renaming the values changes nothing."""
    column = sheet.columns[name].ravel()
    values = column
    if column.dtype == TEXT:
        names = category_names(sheet, name, case_sensitive)
        values = np.array([names[cell] for cell in column.tolist()], TEXT)
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    if len(first) > min(_MAX_CATEGORIES, max(len(column) // 2, 10)):
        raise InputError(
            f"{name} in {sheet.path} has {len(first)} different values in {len(column)} rows, "
            f"too many for categories. {advice}"
        )
    return np.argsort(np.argsort(first))[inverse].astype(np.int32)


def _read_sheet(path: Path, target_column: str, has_header: bool | None) -> Sheet:
    with reading(path), path.open("rb") as file:
        magic = file.read(4)
    if magic == b"\x93NUM":
        raise InputError(f"{path} is one .npy array. Save features and target with numpy.savez.")
    if read := {b"PAR1": read_parquet, b"PK\x03\x04": read_npz}.get(magic):
        return Sheet(path, read(path))
    return read_data_sheet(path, target_column, "target_column", has_header)


def _with_types(sheet: Sheet, categorical: Collection[str], mark: DecimalMark | None) -> Sheet:
    """Each column is floats with NaN where missing, or text with "". Arrays may have more axes."""
    others = {name: cells for name, cells in sheet.columns.items() if name not in categorical}
    if sheet.lines:
        mark = mark or _decimal_mark(dataclasses.replace(sheet, columns=others))
        columns = {
            name: _parsed(sheet, name, mark) if name in others else cells.astype(TEXT)
            for name, cells in sheet.columns.items()
        }
    else:
        columns = {
            name: as_floats_or_text(array, sheet.path, name)
            for name, array in sheet.columns.items()
        }
        for name in columns.keys() - others.keys():
            if columns[name].ndim > 1:
                raise InputError(f"{name} has several values a row, so it cannot be categorical.")
            if columns[name].dtype != TEXT:
                columns[name] = np.where(np.isnan(columns[name]), "", columns[name].astype(TEXT))
    typed = dataclasses.replace(sheet, columns=columns)
    for name in others:
        # Digits that a typed file stores as text are codes.
        if (
            columns[name].dtype == TEXT
            and not np.strings.isdigit(columns[name][columns[name] != ""]).all()
        ):
            check_holds_categories(typed, name)
    return typed


def _decimal_mark(sheet: Sheet) -> DecimalMark:
    """Only columns of numbers are evidence: in text, 1,2 may be a list."""
    numeric = {name: cells for name, cells in sheet.columns.items() if _is_mostly_numbers(cells)}
    mark = evident_mark(itertools.chain(*numeric.values()))
    if mark == "." or (mark == "," and sheet.separator == ";"):
        return mark
    # A whole column of lists looks like decimal commas, so it cannot make thousands of 1.234.
    cause = "{cell} could have decimals or thousands. Set decimal_mark."
    for name, cells in numeric.items():
        if not evident_mark(cells):
            sheet.refuse(name, are_ambiguous(cells, "." if mark else ","), cause)
    return mark or "."


def _is_mostly_numbers(cells: np.ndarray) -> bool:
    filled = [cell for cell in cells[:: len(cells) // 1000 + 1] if not is_missing(cell)]
    return 2 * sum(map(is_number, filled)) > len(filled) or not filled


def _parsed(sheet: Sheet, name: str, mark: DecimalMark) -> np.ndarray:
    """A column that is mostly numbers must be all numbers, so that a typo is not a category."""
    cells = sheet.columns[name]
    numbers, is_filled = parse_numbers(cells, mark), np.array([not is_missing(c) for c in cells])
    is_text = is_filled & np.isnan(numbers)
    if not is_text.any():
        return numbers
    num_words = sum(not _DECORATED_NUMBER.fullmatch(cell) for cell in cells[is_text])
    if 2 * num_words < is_filled.sum():
        cause = f"is not a plain number. Correct it, or {WAYS_OUT}"
        sheet.refuse(name, is_text, "{cell!r:.40} " + cause)
    return cells.astype(TEXT)  # In a text column, "None" and "NA" are ordinary values.
