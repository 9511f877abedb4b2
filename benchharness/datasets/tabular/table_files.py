"""Reads a CSV, Parquet or .npz file as columns of numbers or text."""

import dataclasses
import itertools
import math
import re
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np

from benchharness.datasets.tabular.cells import is_missing
from benchharness.datasets.tabular.sheets import Sheet, find_column, read_sheet
from benchharness.errors import InputError
from benchharness.formats.numbers import DecimalMark, evident_mark, is_ambiguous, parse_number

_DECORATED_NUMBER = re.compile(r"\W*\d[\d.,'\s]*+(?:\W*|[A-Z]{3})|[A-Z]{3}\s[\d.,]+")

TEXT = np.dtypes.StringDType()
"""With a fixed width, one long note would take its room in every row."""


@dataclasses.dataclass(frozen=True)
class Table:
    """Each column is floats with NaN where missing, or text with "". Arrays may have more axes."""

    path: Path
    columns: dict[str, np.ndarray]
    lines: list[int] | None = None

    def place(self, row: int, column: str) -> str:
        where = f"line {self.lines[row]}" if self.lines else f"row {row + 1}"
        return f"{self.path}, {where}, column {column}"


def read_table(
    path: Path, target_column: str, ignored: Collection[str], decimal_mark: DecimalMark | None
) -> Table:
    """The content, not the name, decides the format."""
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None

    if magic == b"\x93NUM":
        raise InputError(f"{path} is one .npy array. Save features and target with numpy.savez.")

    def kept(names: list[str]) -> list[str]:
        dropped = {find_column(names, name, path, "ignore_columns") for name in ignored}
        return [name for name in names if name not in dropped]

    if magic in (b"PAR1", b"PK\x03\x04"):
        arrays = _read_parquet(path) if magic == b"PAR1" else _read_npz(path)
        return Table(path, {name: _typed(arrays[name], path, name) for name in kept(list(arrays))})
    sheet = read_sheet(path, target_column, "target_column")
    names = kept(list(sheet.columns))
    sheet = dataclasses.replace(sheet, columns={name: sheet.columns[name] for name in names})
    mark = decimal_mark or _decimal_mark(sheet)
    return Table(path, {name: _parsed(sheet, name, mark) for name in names}, sheet.lines)


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path} as arrays, without unpickling: {error}") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"{path} is not an .npz file. Save a spreadsheet as CSV.")
    lengths = {name: array.shape[:1] for name, array in arrays.items()}
    if len(set(lengths.values())) != 1 or () in lengths.values():
        raise InputError(f"the arrays of {path} must have one length, not {lengths}.")
    return arrays


def _read_parquet(path: Path) -> dict[str, np.ndarray]:
    import pyarrow as pa
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(path).read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from None
    arrays = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        if name.startswith("__index_level_"):  # Written by pandas.
            continue
        if pa.types.is_string(kind) or pa.types.is_large_string(kind):
            arrays[name] = np.array([cell or "" for cell in column.to_pylist()], TEXT)
            continue
        try:
            arrays[name] = column.cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException:
            arrays[name] = np.empty(len(column), object)
    return arrays


def _typed(array: np.ndarray, path: Path, name: str) -> np.ndarray:
    if array.dtype.kind in "biuf":
        return array.astype(np.float64 if array.ndim == 1 else np.float32)
    if array.dtype.kind in "STU" and array.ndim == 1:
        if array.dtype.kind == "S":
            array = np.strings.decode(array, "utf-8", "backslashreplace")
        return np.strings.strip(array).astype(TEXT)
    raise InputError(f"{name} in {path} is neither numbers nor text. List it in ignore_columns.")


def _decimal_mark(sheet: Sheet) -> DecimalMark:
    if mark := evident_mark(itertools.chain(*sheet.columns.values())):
        return mark
    for name, cells in sheet.columns.items():
        for row, cell in enumerate(cells):
            if "," in cell and is_ambiguous(cell):
                raise InputError(
                    f"{sheet.place(row, name)}: {cell} could have decimals or thousands. "
                    "Set decimal_mark."
                )
    return "."


def _parsed(sheet: Sheet, name: str, mark: DecimalMark) -> np.ndarray:
    """A column that is mostly numbers must be all numbers, so that a slip is not a category."""
    cells = ["" if is_missing(cell) else cell for cell in sheet.columns[name]]
    numbers = [parse_number(cell, mark) if cell else math.nan for cell in cells]
    if None not in numbers:
        return np.array(numbers)
    filled = [(cell, number) for cell, number in zip(cells, numbers, strict=True) if cell]
    numeric = sum(n is not None or bool(_DECORATED_NUMBER.fullmatch(cell)) for cell, n in filled)
    if 2 * numeric > len(filled):
        row = numbers.index(None)
        raise InputError(
            f"{sheet.place(row, name)}: {cells[row]!r:.40} is not a plain number. Correct it, or "
            "list the column in ignore_columns."
        )
    return np.array(sheet.columns[name], TEXT)  # Among names, "None" and "NA" are names too.
