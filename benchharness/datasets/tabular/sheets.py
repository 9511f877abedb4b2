"""Reads a delimited file as named columns of text."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from benchharness.datasets.tabular.cells import column_key
from benchharness.errors import InputError, suggestion
from benchharness.formats.delimited import Row, read_rows

_MAX_TITLE_ROWS = 200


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
    # An unnamed column is the row index that pandas and R write.
    named = [i for i, key in enumerate(keys) if key and not re.fullmatch(r"unnamed:_\d+", key)]
    lines: list[int] = []
    body: list[str] = []  # Flat, since the garbage collector would keep visiting a list a row.
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells, but the header has {width}. "
                f"The row begins with {cells[0]!r:.40}."
            )
        if cells[:width] != header[:width]:  # Joined files repeat their header.
            lines.append(line)
            body += cells[:width]
    if not body:
        raise InputError(f"{path} has no rows below its header.")
    return Sheet(path, {header[i]: body[i::width] for i in named}, lines)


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
    for _, cells in itertools.islice(rows, _MAX_TITLE_ROWS):
        if column_key(column) in map(column_key, cells) and sum(map(bool, cells)) > 1:
            return cells
        seen.append([cell for cell in cells if cell])
    find_column(max(seen, key=len, default=[]), column, path, hparam)
    raise InputError(f"{path} has only the column {column}.")
