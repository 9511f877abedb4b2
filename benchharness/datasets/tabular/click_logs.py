"""Converts a click log into records: regular blocks by column, and any other row by row."""

import itertools
import re
import struct
from collections.abc import Iterator
from pathlib import Path

from benchharness.datasets.tabular.cells import binary_label
from benchharness.datasets.tabular.click_cells import (
    CATEGORIES,
    COUNTS,
    WIDTH,
    read_category,
    read_count,
    read_label,
)
from benchharness.errors import InputError
from benchharness.formats.delimited import Blocks, open_rows
from benchharness.formats.text import open_text
from benchharness.runtime.devices import available_cores

Columns = tuple[list[int], int]
"""Where the label, counts and categories are in a row, and how many cells it has."""

_MAX_THREADS = 4
_PACKED = struct.Struct(f"<f{COUNTS}f{CATEGORIES}I")
_COLUMNS = ["label", *(f"i{n + 1}" for n in range(COUNTS))]
_COLUMNS += [f"c{n + 1}" for n in range(CATEGORIES)]


def is_unlabelled(path: Path) -> bool:
    """As Kaggle's test set is: every line lacks one cell, or the header lacks the label."""
    with open_rows(path) as (_, rows):
        first = [cells for _, cells in itertools.islice(rows, 100)]
    if not first:
        return False
    names = {cell.lower() for cell in first[0]}
    has_id_for_label = len(names) == WIDTH and names - set(_COLUMNS[1:]) == {"id"}
    return has_id_for_label or all(len(cells) == WIDTH - 1 for cells in first)


def convert(path: Path) -> Iterator[bytes]:
    from benchharness.datasets.tabular.click_columns import records_of  # It imports pyarrow.

    def parse(block: str) -> tuple[Columns, bytes | None]:
        columns = log.columns
        return columns, records_of(block, blocks.separator, *columns)

    log = _Log(path)
    with open_text(path) as file:
        blocks = Blocks(file, path)
        for columns, records in blocks.parsed(parse, min(available_cores(), _MAX_THREADS)):
            if records is None or columns != log.columns:  # A header may have come in between.
                records = b"".join(itertools.starmap(log.record, blocks.rows()))
            log.has_records |= bool(records)
            yield records
    if not log.has_records:
        raise InputError(f"{path} holds no click records.")


class _Log:
    """Reads rows in turn, and learns the order of the columns from a header above the records."""

    def __init__(self, path: Path) -> None:
        self.columns: Columns = list(range(WIDTH)), WIDTH
        self.has_records = False
        self._path, self._has_names = path, False
        self._header: list[str] | None = None

    def record(self, line: int, cells: list[str]) -> bytes:
        """Empty for a title or a header."""
        if self._is_heading(cells):
            return b""
        order, width = self.columns
        try:
            if len(cells) < width or any(cells[width:]):
                raise ValueError(
                    f"{len(cells)} cells, but a click log has a label, {COUNTS} counts and "
                    f"{CATEGORIES} categories."
                )
            self.has_records = True
            label, *others = [cells[i] for i in order]
            counts, categories = map(read_count, others[:COUNTS]), others[COUNTS:]
            return _PACKED.pack(read_label(label), *counts, *map(read_category, categories))
        except ValueError as error:
            raise InputError(f"{self._path}, line {line}: {error}") from None

    def _is_heading(self, cells: list[str]) -> bool:
        if not (self.has_records or self._has_names) and binary_label(cells[0]) is None:
            names = [cell.lower() for cell in cells]
            if set(_COLUMNS) <= set(names):
                self.columns = [names.index(name) for name in _COLUMNS], len(cells)
                self._header, self._has_names = cells, True
            # A title, or a header of other names: unlike a record, it has no number in it.
            elif not any(re.fullmatch(r"-?[\d.,]+", cell) for cell in cells):
                self._header = cells
        return cells == self._header
