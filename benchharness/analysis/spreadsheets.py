"""CSV files that come from spreadsheets, and go into them."""

import csv
import dataclasses
import io
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from benchharness.documents import read_text
from benchharness.errors import InputError

_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-", "\N{EN DASH}", "\N{EM DASH}"}
_FORMULA_STARTS = ("=", "+", "-", "@")
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


@dataclasses.dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]
    rows: dict[int, list[str]]
    """By line number."""
    decimal_mark: str | None

    def number(self, line: int, column: int) -> float:
        """NaN for a cell that is empty, or says so."""
        written = self.rows[line][column]
        text = re.sub(r"[\s'\u2019]", "", written).replace("\N{MINUS SIGN}", "-")
        if text.lower() in _MISSING:
            return math.nan
        place = f"{self.path}, line {line}, column {self.header[column]}"
        if self.decimal_mark is None and _AMBIGUOUS.fullmatch(text):
            raise InputError(
                f"{place}: {written} could be a fraction or thousands. Save the file with commas "
                "between cells, and without thousands separators."
            )
        group = "." if self.decimal_mark == "," else ","
        if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}(\{group}\d{{3}})+([.,]\d*)?", text):
            text = text.replace(group, "")
        if self.decimal_mark == ",":
            text = text.replace(",", ".")
        try:
            return float(text.replace("\N{INFINITY}", "inf"))
        except ValueError:
            raise InputError(f"{place}: {written!r:.60} is not a number.") from None


def read_sheet(path: Path) -> Sheet:
    """Any delimiter, encoding and decimal mark; titles, notes and empty rows are left out."""
    text = unicodedata.normalize("NFC", read_text(path, max_bytes=None))
    by_delimiter = {delimiter: _split(text, delimiter, path) for delimiter in "\t;|,"}
    delimiter = max(by_delimiter, key=lambda mark: _header(by_delimiter[mark])[1])
    lines = by_delimiter[delimiter]
    first, _ = _header(lines)
    if not first:
        raise InputError(f"{path} has no header with two or more columns.")
    header = lines[first]
    kept = [i for i, name in enumerate(header) if name or i == 0]
    rows = {}
    for line, cells in lines.items():
        if line > first and len(cells) == 1 and delimiter in cells[0] and text.count('"') % 2:
            raise InputError(f"{path}: a quote is left open, and swallows the rows to line {line}.")
        is_note = len(cells) == 1 and (len(header) > 2 or cells[0].startswith("#"))
        if line <= first or cells == header or not any(cells) or is_note:
            continue
        unnamed = any(cell for i, cell in enumerate(cells) if i not in kept)
        if unnamed or len(cells) <= kept[-1]:
            raise InputError(f"{path}, line {line}: the cells do not match the header's columns.")
        rows[line] = [cells[i] for i in kept]
    if not header[0] and not any(cells[0] for cells in rows.values()):  # A margin.
        kept, rows = kept[1:], {line: cells[1:] for line, cells in rows.items()}
    names = [header[i] for i in kept]
    if repeated := [name for i, name in enumerate(names) if name in names[:i]]:
        raise InputError(f"{path} has the column {repeated[0]} twice.")
    values = (cell for row in rows.values() for cell in row[1:])
    return Sheet(path, names, rows, _decimal_mark(values) or ("." if delimiter == "," else None))


def to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    safe = table.astype(object).map(_as_cell).rename(columns=_as_cell)
    return safe.to_csv(index=False, lineterminator="\n")


def _as_cell(value: Any) -> Any:
    if isinstance(value, list | tuple | Mapping):
        return json.dumps(value)
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value


def _split(text: str, delimiter: str, path: Path) -> dict[int, list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    lines = {}
    try:
        for cells in reader:
            lines[reader.line_num] = [cell.strip() for cell in cells]
        return lines
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from None


def _header(lines: Mapping[int, list[str]]) -> tuple[int, int]:
    """The header's line, and how many lines have as many cells; zeros if there is none."""
    filled = {line: cells for line, cells in lines.items() if any(cells[1:])}
    widths = {line: sum(map(bool, cells[1:])) for line, cells in filled.items()}
    widest = max(widths.values(), default=0)
    first = next((line for line, width in widths.items() if 2 * width > widest), 0)
    return first, sum(len(cells) == len(lines[first]) for cells in filled.values())


def _decimal_mark(cells: Iterable[str]) -> str | None:
    """From the first number that can be read in only one way."""
    for cell in cells:
        match = re.fullmatch(r"[-+]?[\d\s'\u2019.,]*([.,])\d+([eE][-+]?\d+)?", cell)
        if match and cell.count(match[1]) == 1 and not _AMBIGUOUS.fullmatch(cell):
            return match[1]
    return None
