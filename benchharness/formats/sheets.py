"""Reads a delimited file as named columns, and writes one for spreadsheets."""

import collections
import dataclasses
import itertools
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from benchharness.errors import InputError, suggestion
from benchharness.formats.delimited import NumberedRow, open_rows
from benchharness.formats.numbers import (
    DecimalMark,
    are_ambiguous,
    evident_mark,
    is_number,
    parse_numbers,
)

if TYPE_CHECKING:
    import pandas as pd

_MAX_TITLE_ROWS = 200
_NO_HEADER = "If the file has none, set has_header to false: its columns are then 0, 1 and so on."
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
        columns: Arrays of one length. Those of a delimited file hold its cells as strings.
        lines: The line of each row, if the file is text.
        decimal_mark: For `numbers`. None if the file does not show it.
        separator: What is between the cells, if the file is text.
    """

    path: Path
    columns: dict[str, np.ndarray]
    lines: list[int] = dataclasses.field(default_factory=list)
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
            warnings.warn(self._message(column, suspect, cause), stacklevel=1)

    def find(self, wanted: str, hparam: str) -> str:
        """The file's spelling of the column name that `hparam` gives."""
        return _find_column(list(self.columns), wanted, self.path, hparam)

    def numbers(self, column: str) -> np.ndarray:
        """A column of results, which may be infinite. Missing ones are NaN."""
        cells = self.columns[column]
        if self.decimal_mark is None:
            cause = (
                "{cell} could be a fraction or thousands. Save the file with commas between "
                "cells, and without thousands separators."
            )
            self.refuse(column, are_ambiguous(cells), cause)
        numbers = parse_numbers(cells, self.decimal_mark or ".")
        for row in np.flatnonzero(np.isnan(numbers)).tolist():
            if (cell := cells[row]).lower() not in _RESULT_WORDS:
                message = f"{self.place(row, column)}: {cell!r:.60} is not a number."
                if evident_mark([cell]):
                    message += f" The other cells have the decimal mark {self.decimal_mark!r}."
                raise InputError(message)
            numbers[row] = _RESULT_WORDS[cell.lower()]
        return numbers

    def _message(self, column: str, rows: np.ndarray, cause: str) -> str:
        row = int(np.argwhere(rows)[0, 0])
        return f"{self.place(row, column)}: {cause.format(cell=self.columns[column][row])}"


def read_data_sheet(path: Path, column: str, hparam: str, has_header: bool | None = True) -> Sheet:
    """Training data, whose header is the first row that has `column`, the value of `hparam`.

    Without a header, the columns are named 0, 1 and so on. If `has_header` is None, a header that
    looks like an example is refused.
    """
    with open_rows(path) as (separator, rows):
        first = list(itertools.islice(rows, 2 * _MAX_TITLE_ROWS))
        if has_header is False:
            header, position = [str(i) for i in range(len(first[0][1]) if first else 1)], -1
        else:
            position = _header_position(first, path, column, hparam, has_header)
            header = first[position][1]
        if has_header is None and _is_an_example([cells for _, cells in first], position, column):
            raise InputError(
                f"{path}, line {first[position][0]}: the first row with {column!r} looks like an "
                f"example, not a header. {_NO_HEADER} If it is the header, set has_header to true."
            )
        rows = itertools.chain(first[position + 1 :], rows)
        keys = [column_key(name) for name in header]
        # pandas and R write their row index as a column without a name.
        kept = [i for i, key in enumerate(keys) if key and not re.fullmatch(r"unnamed:_\d+", key)]
        _refuse_repeated(filter(None, keys), path)
        sheet = _read_columns(path, header, kept, rows, has_header=has_header is not False)
    if not sheet.lines:
        raise InputError(f"{path} has no rows below its header.")
    return dataclasses.replace(sheet, separator=separator)


def read_results_sheet(path: Path, max_cells: float = math.inf) -> Sheet:
    """Measurements or times, whose header is the first row over half as full as the fullest.

    Notes between the rows are skipped. The first column may have the name "".
    """
    with open_rows(path, max_cells) as (separator, found):
        rows = [(line, [unicodedata.normalize("NFC", c) for c in cells]) for line, cells in found]
    filled = [sum(map(bool, cells[1:])) for _, cells in rows]
    if not (fullest := max(filled, default=0)):
        raise InputError(f"{path} has no header with two or more columns.")
    (_, header), *rows = rows[next(i for i, n in enumerate(filled) if 2 * n > fullest) :]
    _refuse_repeated(filter(None, header), path)
    rows = [(line, cells) for line, cells in rows if not _is_note(cells, header)]
    kept = [i for i, name in enumerate(header) if name or (i == 0 and any(c[0] for _, c in rows))]
    unnamed = [i for i, name in enumerate(header) if i and not name]
    sheet = _read_columns(path, header, kept, rows, must_be_empty=unnamed)
    mark = evident_mark(itertools.chain(*list(sheet.columns.values())[1:]))
    return dataclasses.replace(sheet, decimal_mark=mark or ("." if separator == "," else None))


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


def _read_columns(
    path: Path,
    header: list[str],
    kept: list[int],
    rows: Iterable[NumberedRow],
    must_be_empty: Sequence[int] = (),
    has_header: bool = True,
) -> Sheet:
    width = max(i for i, name in enumerate(header) if name) + 1
    lines: list[int] = []
    body: list[str] = []  # Flat, since one list for each row slows the garbage collector.
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells, but the header has {width}. "
                f"The row begins with {cells[0]!r:.40}."
            )
        if any(cells[i] for i in must_be_empty if i < width):
            raise InputError(f"{path}, line {line}: a value is in a column that has no name.")
        if not has_header or cells[:width] != header[:width]:  # Joined files repeat their header.
            lines.append(line)
            body += cells[:width]
    return Sheet(path, {header[i]: np.array(body[i::width], object) for i in kept}, lines)


def _header_position(
    rows: list[NumberedRow], path: Path, column: str, hparam: str, has_header: bool | None
) -> int:
    seen = []
    for position, (_, cells) in enumerate(rows[:_MAX_TITLE_ROWS]):
        if column_key(column) in map(column_key, cells) and sum(map(bool, cells)) > 1:
            return position
        seen.append([cell for cell in cells if cell])
    names = max(seen, key=len, default=[])
    if has_header is None and column.isdecimal() and column not in names:
        raise InputError(
            f"{path} has no header with {column!r}, which {hparam} names. {_NO_HEADER}"
        )
    _find_column(names, column, path, hparam)
    raise InputError(f"{path} has only the column {column}.")


def _is_an_example(rows: list[list[str]], position: int, column: str) -> bool:
    """Whether the row at `position`, which has the cell `column`, is like the rows around it."""
    header, below = rows[position], [row for row in rows[position + 1 :] if row != rows[position]]
    names = [name for name in header if name]
    follows_a_row = any(sum(map(bool, row)) >= len(names) for row in rows[:position])
    for name, *cells in zip(header, *below, strict=False):
        is_word = not is_number(name) and name.lower() not in (*_MISSING_RESULTS, "?")
        if is_word and 2 * sum(map(is_number, cells)) > len(cells):
            return False
    numbers = [int(name) for name in names if re.fullmatch("[0-9]{1,9}", name)]
    if len(numbers) == sum(map(is_number, names)) > 1 and not follows_a_row:
        is_usual = numbers[0] == 0 or 1800 < numbers[0] < 2100  # From pandas, or years.
        if is_usual and numbers == list(range(numbers[0], numbers[0] + len(numbers))):
            return False
    index = list(map(column_key, header)).index(column_key(column))
    is_a_value = any(
        row[index : index + 1] == [header[index]]
        and list(map(column_key, row)) != list(map(column_key, header))
        for row in below
    )
    return is_number(column) or is_a_value or (follows_a_row and any(map(is_number, names)))


def _find_column(names: list[str], wanted: str, path: Path, hparam: str) -> str:
    for name in names:
        if column_key(name) == column_key(wanted):
            return name
    raise InputError(
        f"{path} has no column {wanted!r}, which {hparam} names.{suggestion(wanted, names)} "
        f"It has: {', '.join(names):.300}."
    )


def _refuse_repeated(names: Iterable[str], path: Path) -> None:
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]}.")


def _is_note(cells: list[str], header: list[str]) -> bool:
    return len(cells) == 1 and (len(header) > 2 or cells[0].startswith("#"))


def _as_cell(value: Any) -> Any:
    if isinstance(value, list | tuple | Mapping):
        return json.dumps(value)
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
