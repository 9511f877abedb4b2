"""A CSV file that grows by one durable row at a time."""

import csv
import io
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from benchharness.documents import read_text
from benchharness.errors import InputError
from benchharness.storage.files import write_atomically

Row = dict[str, str]


class MeasurementFile:
    """Appends rows under one header. A new column leaves the earlier rows' cells empty."""

    def __init__(self, path: Path, step_column: str = "global_step") -> None:
        self.path = path
        self._step_column = step_column
        self._columns: list[str] | None = None

    def rows(self) -> list[Row]:
        """The whole rows, as text. A last line that a crash cut short is left out."""
        return self._read()[1]

    def append(self, row: Mapping[str, Any]) -> None:
        if self._columns is None or not set(row) <= set(self._columns):
            columns, rows = self._read()
            self._write(list(dict.fromkeys([*columns, *row])), [*rows, row])
            return
        try:
            with self.path.open("a", encoding="utf-8", newline="") as file:
                file.write(_as_csv([[_cell(row.get(column)) for column in self._columns]]))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from error

    def replace(self, rows: list[dict[str, Any]]) -> None:
        self._write(list(dict.fromkeys(column for row in rows for column in row)), rows)

    def drop_after(self, step: int) -> None:
        columns, rows = self._read()
        if columns:
            self._write(columns, [row for row in rows if self._step(row) <= step])

    def _step(self, row: Row) -> float:
        try:
            return float(row[self._step_column])
        except (KeyError, ValueError):
            raise InputError(f"{self.path} has a row without a {self._step_column}.") from None

    def _read(self) -> tuple[list[str], list[Row]]:
        if not self.path.exists():
            return [], []
        text = whole_lines(self.path)
        lines = [line for line in csv.reader(io.StringIO(text, newline="")) if any(line)]
        if not lines:
            return [], []
        for number, line in enumerate(lines[1:], 1):
            if len(line) != len(lines[0]):
                raise InputError(
                    f"row {number} of {self.path} has {len(line)} cells for {len(lines[0])} "
                    "columns. Repair or delete that row."
                )
        return lines[0], [dict(zip(lines[0], line, strict=True)) for line in lines[1:]]

    def _write(self, columns: list[str], rows: Iterable[Mapping[str, Any]]) -> None:
        cells = ([_cell(row.get(column)) for column in columns] for row in rows)
        write_atomically(self.path, _as_csv([columns, *cells]))
        self._columns = columns


def whole_lines(path: Path) -> str:
    content = path.read_bytes()
    try:
        # Cut as bytes: a power failure can leave half a character, or zeros, at the end.
        return content[: content.rfind(b"\n") + 1].decode("utf-8-sig")
    except UnicodeDecodeError:
        return read_text(path, max_bytes=None)


def _cell(value: Any) -> str:
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)


def _as_csv(lines: Iterable[list[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue()
