"""CSV files that come from spreadsheets, and go into them."""

import collections
import dataclasses
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from benchharness.errors import InputError
from benchharness.formats.delimited import Row, open_rows
from benchharness.formats.numbers import DecimalMark, evident_mark, is_ambiguous, parse_number

_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-", "\N{EN DASH}", "\N{EM DASH}"}
_INFINITY = re.compile("([-+\N{MINUS SIGN}]?)(inf|infinity|\N{INFINITY})", re.IGNORECASE)
_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclasses.dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]
    rows: dict[int, list[str]]
    """By line number."""
    decimal_mark: DecimalMark | None

    def number(self, line: int, column: int) -> float:
        """NaN for a cell that is empty, or says so."""
        cell = self.rows[line][column]
        if cell.lower() in _MISSING:
            return math.nan
        if infinite := _INFINITY.fullmatch(cell):
            return math.inf if infinite[1] in ("", "+") else -math.inf
        place = f"{self.path}, line {line}, column {self.header[column]}"
        if self.decimal_mark is None and is_ambiguous(cell):
            raise InputError(
                f"{place}: {cell} could be a fraction or thousands. Save the file with commas "
                "between cells, and without thousands separators."
            )
        number = parse_number(cell, self.decimal_mark or ".")
        if number is None:
            hint = f" The other cells have the decimal mark {self.decimal_mark!r}."
            raise InputError(
                f"{place}: {cell!r:.60} is not a number.{hint if evident_mark([cell]) else ''}"
            )
        return number


def read_sheet(path: Path, max_cells: float = math.inf) -> Sheet:
    """Any delimiter, encoding and decimal mark; titles, notes and empty rows are left out."""
    with open_rows(path) as (separator, found):
        lines = _collect(found, path, max_cells)
    first = _header_line(lines)
    if not first:
        raise InputError(f"{path} has no header with two or more columns.")
    header = lines[first]
    kept = [i for i, name in enumerate(header) if name or i == 0]
    rows = {}
    for line, cells in lines.items():
        is_note = len(cells) == 1 and (len(header) > 2 or cells[0].startswith("#"))
        if line <= first or cells == header or is_note:
            continue
        rows[line] = [cells[i] for i in kept if i < len(cells)]
        if len(cells) <= kept[-1] or sum(map(bool, cells)) > sum(map(bool, rows[line])):
            raise InputError(f"{path}, line {line}: the cells do not match the header's columns.")
    if not header[0] and not any(cells[0] for cells in rows.values()):  # A margin.
        kept, rows = kept[1:], {line: cells[1:] for line, cells in rows.items()}
    names = [header[i] for i in kept]
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise InputError(f"{path} has the column {repeated[0]} twice.")
    mark = evident_mark(cell for row in rows.values() for cell in row[1:])
    return Sheet(path, names, rows, mark or ("." if separator == "," else None))


def to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    safe = table.astype(object).map(_as_cell).rename(columns=_as_cell)
    return safe.to_csv(index=False, lineterminator="\n")


def _as_cell(value: Any) -> Any:
    if isinstance(value, list | tuple | Mapping):
        return json.dumps(value)
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value


def _collect(rows: Iterable[Row], path: Path, max_cells: float) -> dict[int, list[str]]:
    lines, count = {}, 0
    for line, cells in rows:
        count += len(cells)
        if count > max_cells:
            raise InputError(f"{path} has more than the limit of {max_cells:,} cells.")
        lines[line] = [unicodedata.normalize("NFC", cell) for cell in cells]
    return lines


def _header_line(lines: Mapping[int, list[str]]) -> int:
    """The first that is over half as full as the fullest; 0 if there is none."""
    widths = {line: sum(map(bool, cells[1:])) for line, cells in lines.items()}
    widest = max(widths.values(), default=0)
    return next((line for line, width in widths.items() if 2 * width > widest), 0)
