"""The user's own table, from CSV, Parquet or .npz: one target column, and features."""

import collections
import functools
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Literal

import numpy as np

from benchharness.datasets.core.copies import row_hashes, split_with_copies
from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.split_names import describe_origin
from benchharness.datasets.core.splits import Arrays, random_tenths, stratified_tenths
from benchharness.datasets.tabular.cells import is_missing
from benchharness.datasets.tabular.features import input_matrix
from benchharness.datasets.tabular.summary_rows import check_no_summary_rows
from benchharness.datasets.tabular.text_columns import (
    WAYS_OUT,
    category_names,
    check_holds_categories,
)
from benchharness.datasets.tabular.typed_files import (
    as_floats_or_text,
    read_npz,
    read_parquet,
)
from benchharness.errors import InputError
from benchharness.formats.arrow import Cells, as_mask, as_strings, release_freed_memory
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
    if sheet.lines:
        ignored = list(map(as_strings, ignored))
    target = sheet.find(target_column, "target_column")
    if not len(sheet.columns[target]):
        raise InputError(f"{path} has no rows.")
    _set_types(sheet, categorical, decimal_mark)
    names = sorted(sheet.columns, key=column_key)  # So that the file's order does not matter.
    names = [name for name in names if name != target and sheet.columns[name].size]
    if not names:
        raise InputError(f"{path} has no features beside {target}.")
    features = [_feature(sheet, name, case_sensitive) for name in names]
    check_no_summary_rows(sheet, ignored)
    targets = _classes(sheet, target, case_sensitive) if classify else _values(sheet, target)

    tenths = functools.partial(stratified_tenths, labels=targets) if stratify else random_tenths
    rows = split_with_copies(row_hashes([*features, targets]), tenths)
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


def _feature(sheet: Sheet, name: str, case_sensitive: bool | None) -> np.ndarray:
    """Floats, or the integer codes of categories."""
    column = sheet.columns[name]
    if column.dtype == object:
        return _codes(sheet, name, case_sensitive, "List it in ignore_columns.")
    sheet.refuse(name, np.abs(column) > np.finfo(np.float32).max, "the value is too large.")
    if missing := np.isnan(column).sum():
        message = f"{name} in {sheet.path} lacks {missing} values. They become the mean."
        warnings.warn(message)
    return column[:, None] if column.ndim == 1 else column


def _classes(sheet: Sheet, name: str, case_sensitive: bool | None) -> np.ndarray:
    column = sheet.columns[name]
    advice = "For real values, use --hparam_file=table_regression."
    if column.size != len(column):
        raise InputError(f"{name} in {sheet.path} has several values a row. {advice}")
    is_text = column.dtype == object
    sheet.refuse(name, column == "" if is_text else np.isnan(column), "the value is missing.")
    if not is_text:
        sheet.refuse(name, column != np.round(column), f"the value is not a class. {advice}")
    codes = _codes(sheet, name, case_sensitive, advice)
    if not codes.any():
        raise InputError(f"{name} in {sheet.path} has only the class {column[0]}.")
    if is_text:
        advice = "counts as a class. If it stands for an unknown one, remove those rows."
        sheet.warn(name, np.isin(column, list(filter(is_missing, set(column)))), "{cell} " + advice)
    is_alone = np.bincount(codes)[codes] == 1
    sheet.warn(name, is_alone, "no other row has the class {cell}. Is it a slip?")
    return codes


def _values(sheet: Sheet, name: str) -> np.ndarray:
    column = sheet.columns[name]
    if column.dtype == object:
        raise InputError(f"{sheet.place(0, name)}: regression needs numbers, not text.")
    sheet.refuse(
        name, ~(np.abs(column) <= np.finfo(np.float32).max), "the value is missing or infinite."
    )
    return column.reshape(len(column), -1).astype(np.float32)


def _codes(sheet: Sheet, name: str, case_sensitive: bool | None, advice: str) -> np.ndarray:
    """Numbers the values by first appearance, so that renaming the values changes nothing."""
    cells = sheet.columns[name].ravel().tolist()
    if sheet.columns[name].dtype == object:
        names = category_names(sheet, name, case_sensitive)
    else:
        names = {cell: cell for cell in dict.fromkeys(cells)}
    codes = {value: code for code, value in enumerate(dict.fromkeys(names.values()))}
    if len(codes) > min(_MAX_CATEGORIES, max(len(cells) // 2, 10)):
        raise InputError(
            f"{name} in {sheet.path} has {len(codes)} different values in {len(cells)} rows, "
            f"too many for categories. {advice}"
        )
    code_of = {cell: codes[value] for cell, value in names.items()}
    return np.fromiter(map(code_of.get, cells), np.int32)


def _read_sheet(path: Path, target_column: str, has_header: bool | None) -> Sheet:
    with reading(path), path.open("rb") as file:
        magic = file.read(4)
    if magic == b"\x93NUM":
        raise InputError(f"{path} is one .npy array. Save features and target with numpy.savez.")
    if read := {b"PAR1": read_parquet, b"PK\x03\x04": read_npz}.get(magic):
        return Sheet(path, read(path))
    return read_data_sheet(path, target_column, "target_column", has_header)


def _set_types(sheet: Sheet, categorical: Collection[str], mark: DecimalMark | None) -> None:
    """Makes each column floats with NaN where missing, or strings. Arrays may have more axes."""
    columns = sheet.columns
    if sheet.lines:
        mark = mark or _decimal_mark(sheet, [name for name in columns if name not in categorical])
        for name in columns:  # In place, so that memory never holds all the text and all floats.
            is_text = name in categorical
            columns[name] = as_strings(columns[name]) if is_text else _parsed(sheet, name, mark)
            release_freed_memory()
    else:
        for name in columns:
            columns[name] = column = as_floats_or_text(columns[name], sheet.path, name)
            if name in categorical and column.ndim > 1:
                raise InputError(f"{name} has several values a row, so it cannot be categorical.")
            if name in categorical and column.dtype != object:
                columns[name] = np.where(np.isnan(column), "", column.astype(str)).astype(object)
    for name, column in columns.items():
        is_unasked = column.dtype == object and name not in categorical
        # Digits that a typed file stores as text are codes.
        if is_unasked and not all(cell.isdigit() for cell in column if cell):
            check_holds_categories(sheet, name)


def _decimal_mark(sheet: Sheet, names: list[str]) -> DecimalMark:
    """Only columns of numbers are evidence: in text, 1,2 may be a list."""
    numeric = {n: sheet.columns[n] for n in names if _is_mostly_numbers(sheet.columns[n])}
    mark = evident_mark(numeric.values())
    if mark == "." or (mark == "," and sheet.separator == ";"):
        return mark
    # A whole column of lists looks like decimal commas, so it cannot make thousands of 1.234.
    cause = "{cell} could have decimals or thousands. Set decimal_mark."
    for name, cells in numeric.items():
        is_ambiguous = are_ambiguous(cells, "." if mark else ",")
        if is_ambiguous.any() and not evident_mark([cells]):
            sheet.refuse(name, is_ambiguous, cause)
    return mark or "."


def _is_mostly_numbers(cells: Cells) -> bool:
    sample = cells.filter(as_mask(np.arange(len(cells)) % (len(cells) // 1000 + 1) == 0))
    filled = [cell for cell in sample.to_pylist() if not is_missing(cell)]
    return 2 * sum(map(is_number, filled)) > len(filled) or not filled


def _parsed(sheet: Sheet, name: str, mark: DecimalMark) -> np.ndarray:
    """A column that is mostly numbers must be all numbers, so that a typo is not a category."""
    cells = sheet.columns[name]
    numbers = parse_numbers(cells, mark)
    others = collections.Counter(as_strings(cells.filter(as_mask(np.isnan(numbers)))).tolist())
    texts = {cell: count for cell, count in others.items() if not is_missing(cell)}
    if not texts:
        return numbers
    strings = as_strings(cells)
    num_words = sum(count for cell, count in texts.items() if not _DECORATED_NUMBER.fullmatch(cell))
    if 2 * num_words < np.count_nonzero(~np.isnan(numbers)) + sum(texts.values()):
        cause = f"is not a plain number. Correct it, or {WAYS_OUT}"
        sheet.refuse(name, strings == next(iter(texts)), "{cell!r:.40} " + cause)
    return strings  # In a text column, "None" and "NA" are ordinary values.
