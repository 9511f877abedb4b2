"""Reads CSV files and their relatives as people save them."""

import collections
import csv
import dataclasses
import inspect
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from benchharness.datasets.text_files import open_text
from benchharness.errors import InputError, suggestion

Row = tuple[int, list[str]]
"""A line's number, and its cells without the spaces around them."""

_SEPARATORS = "\t;|,"  # The comma last, since it may also be a decimal mark.
_SAMPLE_LINES = 200
_MAX_LINE = 10_000_000
MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n"])
_LABEL_WORDS = {
    word: float(value)
    for pair in ("false true", "no yes", "n y", "inactive active", "negative positive")
    for value, word in enumerate(pair.split())
}


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING


def binary_label(cell: str) -> float | None:
    """0, 1, NaN if it is missing, or None if it is no label."""
    if is_missing(cell):
        return math.nan
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return _LABEL_WORDS.get(cell.casefold())
    return number if number in (0, 1) else None


def folded(text: str) -> str:
    """One form for texts that differ only in case, or in how Unicode spells them."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def column_key(name: str) -> str:
    """Names that differ only in case, or in spaces for underscores, are one name."""
    return re.sub(r"[\s_]+", "_", folded(name))


def read_rows(path: Path) -> Iterator[Row]:
    """Every row that is not blank. The separator is found from the first lines."""
    with open_text(path) as file:
        lines = _lines(file, path)
        sample = list(itertools.islice(lines, _SAMPLE_LINES))
        if sample and (declared := re.fullmatch(r'"?sep=(.)"?\s*', sample[0], re.IGNORECASE)):
            separator, sample[0] = declared[1], "\n"
        else:
            separator = _separator(sample)
        source = (line for part in (sample, lines) for line in part)
        reader = csv.reader(source, delimiter=separator, skipinitialspace=True)
        start = 1
        try:
            for cells in reader:
                # Only inside a quote does the reader look past a row's last line.
                if inspect.getgeneratorstate(source) == inspect.GEN_CLOSED:
                    raise csv.Error("a cell runs to the end of the file")
                stripped = [cell.strip() for cell in cells]
                if any(stripped) and stripped != ["\x1a"]:  # DOS marked the end of a file so.
                    yield start, stripped
                start = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{path}, line {start}: {error}. Is a quote left open?") from None


@dataclasses.dataclass(frozen=True)
class Sheet:
    """Named columns of text, with the line of each row for errors."""

    path: Path
    columns: dict[str, list[str]]
    lines: list[int]

    def place(self, row: int, column: str) -> str:
        return f"{self.path}, line {self.lines[row]}, column {column}"


def read_sheet(path: Path, column: str, hparam: str) -> Sheet:
    """The table below the first row that names `column`. Columns without a name are left out."""
    rows = read_rows(path)
    header = _find_header(rows, path, column, hparam)
    keys = [column_key(name) for name in header]
    if repeated := [key for key, n in collections.Counter(keys).items() if key and n > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]}.")
    width = max(i for i, name in enumerate(header) if name) + 1
    lines, body = [], []
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells, but the header has {width}. "
                f"The row begins with {cells[0]!r:.40}."
            )
        if cells[:width] != header[:width]:  # Joined files repeat their header.
            lines.append(line)
            body.append(cells)
    if not body:
        raise InputError(f"{path} has no rows below its header.")
    # An unnamed column is the row index that pandas and R write.
    named = [i for i, key in enumerate(keys) if key and not re.fullmatch(r"unnamed:_\d+", key)]
    return Sheet(path, {header[i]: [cells[i] for cells in body] for i in named}, lines)


def find_column(names: list[str], wanted: str, path: Path, hparam: str) -> str:
    for name in names:
        if column_key(name) == column_key(wanted):
            return name
    raise InputError(
        f"{path} has no column {wanted!r}, which {hparam} names.{suggestion(wanted, names)} "
        f"It has: {', '.join(names):.300}."
    )


def _find_header(rows: Iterator[Row], path: Path, column: str, hparam: str) -> list[str]:
    seen = []
    for _, cells in itertools.islice(rows, _SAMPLE_LINES):
        if column_key(column) in map(column_key, cells) and sum(map(bool, cells)) > 1:
            return cells
        seen.append([cell for cell in cells if cell])
    find_column(max(seen, key=len, default=[]), column, path, hparam)
    raise InputError(f"{path} has only the column {column}.")


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    while line := file.readline(_MAX_LINE):
        if len(line) == _MAX_LINE:
            raise InputError(f"{path} has a line of over {_MAX_LINE:,} characters.")
        yield line.removeprefix("\ufeff")  # Joined files keep each one's byte-order mark.


def _separator(sample: list[str]) -> str:
    """The one that cuts the most lines into the same number of cells."""

    def agreement(separator: str) -> int:
        try:
            rows = list(csv.reader(sample, delimiter=separator, skipinitialspace=True))
        except csv.Error:
            return 0
        widths = collections.Counter(len(row) for row in rows if len(row) > 1)
        return max(widths.values(), default=0)

    return max(_SEPARATORS, key=agreement)
