"""Finds the columns of a click log, and converts it into records."""

import collections
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from benchharness.datasets.tabular.cells import binary_label
from benchharness.datasets.tabular.click_cells import (
    CATEGORIES,
    COUNTS,
    WIDTH,
    read_count,
    read_label,
)
from benchharness.datasets.tabular.click_columns import records_of
from benchharness.errors import InputError
from benchharness.formats.delimited import Block, DelimitedFile, open_delimited

_BLOCKS_AHEAD = 2
_COLUMNS = ["label", *(f"i{n + 1}" for n in range(COUNTS))]
_COLUMNS += [f"c{n + 1}" for n in range(CATEGORIES)]


def is_unlabelled(path: Path) -> bool:
    """As Kaggle's test set is: every line lacks one cell, or the header lacks the label."""
    with open_delimited(path) as file:
        first = [row.cells for row in file.first_rows]
    if not first:
        return False
    names = {cell.lower() for cell in first[0]}
    has_id_for_label = len(names) == WIDTH and names - set(_COLUMNS[1:]) == {"id"}
    return has_id_for_label or all(len(cells) == WIDTH - 1 for cells in first)


def convert(path: Path) -> Iterator[bytes]:
    """A second thread converts each block while the next one is parsed."""
    pending: collections.deque[Future[bytes]] = collections.deque()
    with open_delimited(path) as file, ThreadPoolExecutor(1) as pool:
        for block in _blocks(file):
            if len(block.lines):
                pending.append(pool.submit(_records, block, path))
            if len(pending) > _BLOCKS_AHEAD:
                yield pending.popleft().result()
        if not pending:
            raise InputError(f"{path} holds no click records.")
        yield from (future.result() for future in pending)


def _blocks(file: DelimitedFile) -> Iterator[Block]:
    """With the columns in the order of `_COLUMNS`, which is also that of a log with no header."""
    header: list[str] = []
    for line, cells in file.first_rows:
        names = [cell.lower() for cell in cells]
        if set(_COLUMNS) <= set(names):
            order = [names.index(name) for name in _COLUMNS]
            blocks = file.blocks(line, len(cells), cells)
            return (Block(block.lines, block.cells.select(order)) for block in blocks)
        has_number = any(re.fullmatch(r"-?[\d.,]+", cell) for cell in cells)
        if has_number or binary_label(cells[0]) is not None:
            return file.blocks(line, WIDTH, header)
        header = cells  # Or a title.
    return iter(())


def _records(block: Block, path: Path) -> bytes:
    try:
        return records_of(block.cells)
    except ValueError:
        for line, row in zip(block.lines, block.cells.to_pylist(), strict=True):
            label, *counts = list(row.values())[: 1 + COUNTS]
            try:
                read_label(label)
                list(map(read_count, counts))
            except ValueError as error:
                raise InputError(f"{path}, line {line}: {error}") from None
        raise
