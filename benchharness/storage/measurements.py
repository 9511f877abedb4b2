"""A CSV file that grows by one row at a time."""

import csv
import io
import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from benchharness.errors import InputError
from benchharness.formats.text import read_text
from benchharness.storage.files import sync, write_atomically, writing

TextRow = dict[str, str]

_SYNC_SECS = 1.0


def whole_lines(path: Path) -> str:
    """The text without a last line that is still being written, or that a crash cut short."""
    content = path.read_bytes()
    # Cut as bytes: a power failure can leave half a character, or zeros, at the end.
    content = content[: content.rfind(b"\n") + 1]
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:  # Trials write UTF-8, so an editor saved it, and it is complete.
        return read_text(path, max_bytes=None)


def finished_text(path: Path, remedy: str) -> str:
    """The text of a file that was written to its end. The last line may lack its line break."""
    text = read_text(path, max_bytes=None)
    if text.strip() and not text.endswith(("\n", "\r")):
        lines = text.strip().splitlines()
        header, last = (next(csv.reader([line])) for line in (lines[0], lines[-1]))
        if len(lines) == 1 or len(last) < len(header):
            raise InputError(
                f"the last line of {path} is cut short. Restore the file from a copy, or {remedy}."
            )
    return text


class MeasurementFile:
    """Appends rows under one header. A new column leaves the earlier rows' cells empty."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: list[str] | None = None
        self._is_synced, self._synced_at = True, -math.inf

    def rows(self) -> list[TextRow]:
        """The complete rows, as text. A last line that a crash cut short is left out."""
        return self._read()[1]

    def append(self, row: Mapping[str, Any]) -> None:
        if self._columns is None or not set(row) <= set(self._columns):
            columns, rows = self._read()
            self._write(list(dict.fromkeys([*columns, *row])), [*rows, row])
            return
        with writing(self.path), self.path.open("a", encoding="utf-8", newline="") as file:
            file.write(_as_csv(self._columns, [row]))
        self._is_synced = False
        if time.monotonic() >= self._synced_at + _SYNC_SECS:
            self.sync()

    def sync(self) -> None:
        """Makes the rows survive a power failure. They survive a kill without this."""
        if not self._is_synced:
            with writing(self.path):
                sync(self.path)
        self._is_synced, self._synced_at = True, time.monotonic()

    def replace(self, rows: list[dict[str, Any]]) -> None:
        self._write(list(dict.fromkeys(column for row in rows for column in row)), rows)

    def drop_after(self, step: int) -> None:
        """Removes the rows after `step`. Those up to `step` must have been written completely."""
        columns, rows = self._read()
        if max(map(self._step, rows), default=-1) < step:
            remedy = "delete the newest checkpoint to make the row again"
            columns, rows = self._read(lambda path: finished_text(path, remedy))
        else:
            self.warn_if_torn()
        if columns:
            self._write(columns, [row for row in rows if self._step(row) <= step])

    def warn_if_torn(self) -> None:
        if self.path.exists() and self.path.read_bytes().rpartition(b"\n")[2].strip(b"\0"):
            warnings.warn(f"the last line of {self.path} is cut short. Its row is made again.")

    def _step(self, row: TextRow) -> float:
        try:
            return float(row["global_step"])
        except (KeyError, ValueError):
            raise InputError(f"{self.path} has a row without a global_step.") from None

    def _read(self, read: Callable[[Path], str] = whole_lines) -> tuple[list[str], list[TextRow]]:
        text = read(self.path) if self.path.exists() else ""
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
        header = {column: column for column in columns}
        write_atomically(self.path, _as_csv(columns, [header, *rows]))
        self._columns, self._is_synced, self._synced_at = columns, True, time.monotonic()


def _as_csv(columns: list[str], rows: Iterable[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    cells = ([_cell(row.get(column)) for column in columns] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue()


def _cell(value: Any) -> str:
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)
