"""Reads a delimited file as named columns, and writes one for spreadsheets."""

import array
import collections
import dataclasses
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from benchharness.errors import InputError, suggestion
from benchharness.formats.arrow import Cells
from benchharness.formats.delimited import Block, Row, open_delimited
from benchharness.formats.numbers import (
    DecimalMark,
    are_ambiguous,
    evident_mark,
    is_number,
    parse_numbers,
)

if TYPE_CHECKING:
    import pandas as pd

_NO_HEADER = "If the file has none, set has_header to false: its columns are then 0, 1 and so on."
_UNNAMED = re.compile(r"|unnamed:_\d+")
_MARKS: tuple[DecimalMark, ...] = (".", ",")
_FORMULA_STARTS = ("=", "+", "-", "@")
_MISSING_RESULTS = ("", "nan", "na", "n/a", "#n/a", "null", "none", *"-\N{EN DASH}\N{EM DASH}")
_RESULT_WORDS = dict.fromkeys(_MISSING_RESULTS, math.nan) | {
    sign + word: value
    for sign, value in {"": math.inf, "+": math.inf, "-": -math.inf, "\u2212": -math.inf}.items()
    for word in ("inf", "infinity", "\N{INFINITY}")
}


@dataclasses.dataclass(frozen=True)
class Sheet:
    """Named columns from a file.

    Attributes:
        columns: Arrays of one length, NumPy's or pyarrow's.
        lines: The line of each row, if the file is text.
        decimal_mark: For `numbers`. None if the file does not show it.
        separator: What is between the cells, if the file is text.
    """

    path: Path
    columns: dict[str, Any]
    lines: Sequence[int] = ()
    decimal_mark: DecimalMark | None = None
    separator: str = ""

    def place(self, row: int, column: str | None = None) -> str:
        """Where a row or a cell is, for error messages."""
        where = f"line {self.lines[row]}" if self.lines else f"row {row + 1}"
        return f"{self.path}, {where}" + ("" if column is None else f", column {column}")

    def refuse(self, column: str, wrong: np.ndarray, cause: str) -> None:
        """Raises for the first row that is `wrong`. In `cause`, `{cell}` stands for its cell."""
        if wrong.any():
            raise InputError(self._message(column, wrong, cause))

    def warn(self, column: str, suspect: np.ndarray, cause: str) -> None:
        """Like `refuse`, but only warns."""
        if suspect.any():
            warnings.warn(self._message(column, suspect, cause))

    def find(self, wanted: str, hparam: str) -> str:
        """The file's spelling of the column name that `hparam` gives."""
        return _find_column(list(self.columns), wanted, self.path, hparam)

    def with_mark_of(self, column: str) -> "Sheet":
        """Settles the decimal mark by a column that holds no thousands, as 3.529 could be."""
        marks = {mark for mark in _MARKS for cell in self.columns[column] if mark in cell}
        if self.decimal_mark or len(marks) != 1:
            return self
        return dataclasses.replace(self, decimal_mark=marks.pop())

    def numbers(self, column: str) -> np.ndarray:
        """A column of results, which may be infinite. Missing ones are NaN."""
        cells = pa.chunked_array([self.columns[column]], pa.string())
        if self.decimal_mark is None:
            cause = (
                "{cell} could be a fraction or thousands. Save the file with commas between "
                "cells, and without thousands separators."
            )
            self.refuse(column, are_ambiguous(cells), cause)
        numbers = parse_numbers(cells, self.decimal_mark or ".")
        for row in np.flatnonzero(np.isnan(numbers)).tolist():
            if (cell := self.columns[column][row]).lower() not in _RESULT_WORDS:
                message = f"{self.place(row, column)}: {cell!r:.60} is not a number."
                if is_number(cell):
                    message += f" The other cells have the decimal mark {self.decimal_mark!r}."
                raise InputError(message)
            numbers[row] = _RESULT_WORDS[cell.lower()]
        return numbers

    def _message(self, column: str, rows: np.ndarray, cause: str) -> str:
        row = int(np.argwhere(rows)[0, 0])
        cell = self.columns[column][row]
        cell = cell.as_py() if isinstance(cell, pa.Scalar) else cell
        return f"{self.place(row, column)}: {cause.format(cell=cell)}"


def read_data_sheet(path: Path, column: str, hparam: str, has_header: bool | None = True) -> Sheet:
    """Training data as pyarrow's strings. The header is the first row that has `column`.

    Without a header, the columns are named 0, 1 and so on. If `has_header` is None, a header that
    looks like an example is refused.
    """
    with open_delimited(path) as file:
        if not file.first_rows:
            raise InputError(f"{path} is empty.")
        if has_header is False:
            line, cells = file.first_rows[0]
            names = [str(number) for number in range(len(cells))]
        else:
            line, names = _find_header(file.first_rows, path, column, hparam, has_header)
        _refuse_repeated(map(column_key, names), path)
        names = _without_empty_end(names)
        lines, cells = _joined(file.blocks(line, len(names), () if has_header is False else names))
    if not lines:
        raise InputError(f"{path} has no rows below its header.")
    # pandas and R write their row index as a column without a name.
    named = {name: i for i, name in enumerate(names) if not _UNNAMED.fullmatch(column_key(name))}
    return Sheet(path, {name: cells[i] for name, i in named.items()}, lines, None, file.separator)


def read_results_sheet(path: Path, max_cells: float = math.inf) -> Sheet:
    """Measurements or times, as NumPy arrays of strings. The first column may have the name "".

    Rows at most half as full as the fullest are titles. A lone cell between the rows is a note.
    """

    def is_note(cells: list[str]) -> bool:
        return len(cells) == 1 and (len(header) > 2 or cells[0].startswith("#"))

    with open_delimited(path) as file:
        filled = [sum(map(bool, row.cells[1:])) for row in file.first_rows]
        if not any(filled):
            raise InputError(f"{path} has no header with two or more columns.")
        line, header = file.first_rows[np.argmax(2 * np.array(filled) > max(filled))]
        names = _without_empty_end(header)
        lines, cells = _joined(file.blocks(line, len(names), names, is_note, max_cells))
    mark = evident_mark(cells[1:]) or ("." if file.separator == "," else None)
    sheet, names = Sheet(path, {}, lines, mark), [unicodedata.normalize("NFC", n) for n in names]
    _refuse_repeated(names, path)
    for position, (name, column) in enumerate(zip(names, cells, strict=True)):
        texts = np.array([unicodedata.normalize("NFC", c) for c in column.to_pylist()], object)
        if position and not name and texts.any():
            place = sheet.place(int(np.argmax(texts != "")))
            raise InputError(f"{place}: a value is in a column that has no name.")
        if name or texts.any():
            sheet.columns[name] = texts
    return sheet


def to_csv(table: "pd.DataFrame") -> str:
    """Puts an apostrophe before any text that a spreadsheet would run as a formula."""
    safe = table.astype(object).map(_as_cell).rename(columns=_as_cell)
    return safe.to_csv(index=False, lineterminator="\n")


def folded(text: str) -> str:
    """One form for texts that differ only in letter case or Unicode normalization."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def column_key(name: str) -> str:
    """Equal for names that differ only in letter case, or in spaces for underscores."""
    return re.sub(r"[\s_]+", "_", folded(name))


def _joined(blocks: Iterable[Block]) -> tuple[Sequence[int], list[Cells]]:
    """The line of each row, and the columns."""
    lines, tables = array.array("q"), []
    for block in blocks:
        lines.frombytes(block.lines.tobytes())
        tables.append(block.cells)
    return lines, pa.concat_tables(tables).columns


def _without_empty_end(names: list[str]) -> list[str]:
    return names[: max(i for i, name in enumerate(names) if name) + 1]


def _find_header(
    rows: list[Row], path: Path, column: str, hparam: str, has_header: bool | None
) -> Row:
    for row in rows:
        if column_key(column) in map(column_key, row.cells) and sum(map(bool, row.cells)) > 1:
            if has_header is None and _is_an_example(row, rows, column):
                raise InputError(
                    f"{path}, line {row.line}: the first row with {column!r} looks like an "
                    f"example, not a header. {_NO_HEADER} If it is one, set has_header to true."
                )
            return row
    names = max((list(filter(None, row.cells)) for row in rows), key=len)
    if has_header is None and column.isdecimal() and column not in names:
        raise InputError(
            f"{path} has no header with {column!r}, which {hparam} names. {_NO_HEADER}"
        )
    _find_column(names, column, path, hparam)
    raise InputError(f"{path} has only the column {column}.")


def _is_an_example(row: Row, rows: list[Row], column: str) -> bool:
    """Whether the row that has the cell `column` is like the other rows, and so no header."""
    keys, names = list(map(column_key, row.cells)), list(filter(None, row.cells))
    below = [cells for line, cells in rows if line > row.line and cells != row.cells]
    for name, *cells in zip(row.cells, *below, strict=False):
        is_word = not is_number(name) and name.lower() not in (*_MISSING_RESULTS, "?")
        if is_word and 2 * sum(map(is_number, cells)) > len(cells):
            return False  # A word above numbers is their name.
    numbers = list(filter(is_number, names))
    follows_a_row = any(sum(map(bool, c)) >= len(names) for line, c in rows if line < row.line)
    if _are_positions_or_years(numbers) and not follows_a_row:
        return False
    i = keys.index(column_key(column))
    recurs = any(c[i : i + 1] == [row.cells[i]] and list(map(column_key, c)) != keys for c in below)
    return is_number(column) or recurs or (follows_a_row and bool(numbers))


def _are_positions_or_years(names: list[str]) -> bool:
    """Consecutive whole numbers, from 0 as pandas names columns, or from a year."""
    if len(names) < 2 or not all(re.fullmatch("[0-9]{1,9}", name) for name in names):
        return False
    first, steps = int(names[0]), np.diff(list(map(int, names)))
    return (first == 0 or 1800 < first < 2100) and bool((steps == 1).all())


def _find_column(names: list[str], wanted: str, path: Path, hparam: str) -> str:
    for name in names:
        if column_key(name) == column_key(wanted):
            return name
    raise InputError(
        f"{path} has no column {wanted!r}, which {hparam} names.{suggestion(wanted, names)} "
        f"It has: {', '.join(names):.300}."
    )


def _refuse_repeated(names: Iterable[str], path: Path) -> None:
    if repeated := [name for name, n in collections.Counter(names).items() if name and n > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]}.")


def _as_cell(value: Any) -> Any:
    if isinstance(value, list | tuple | Mapping):
        return json.dumps(value)
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
