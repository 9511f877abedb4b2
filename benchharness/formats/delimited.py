"""Splits a delimited file into rows of cells, and finds its separator."""

import collections
import contextlib
import csv
import inspect
import itertools
import math
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO

from benchharness.errors import InputError
from benchharness.formats.text import open_text

NumberedRow = tuple[int, list[str]]
"""A line's number, and its cells without the spaces around them."""

_SEPARATORS = "\t;|,"  # The comma last, since it may also be a decimal mark.
_DECLARATION = re.compile(r'"?sep=([^" \n])"?\s*', re.IGNORECASE)
_SAMPLE_LINES = 200
_MAX_LINE = 10_000_000


@contextlib.contextmanager
def open_rows(
    path: Path, max_cells: float = math.inf
) -> Iterator[tuple[str, Iterator[NumberedRow]]]:
    """The separator, which is found from the first lines, and every row that is not blank."""
    with open_text(path) as file:
        lines = _lines(file, path)
        sample = list(itertools.islice(lines, _SAMPLE_LINES))
        if sample and (declared := _DECLARATION.fullmatch(sample[0])):
            separator, sample[0] = declared[1], "\n"
        else:
            separator = _separator(sample)
        all_lines = (line for part in (sample, lines) for line in part)
        yield separator, _rows(all_lines, separator, path, max_cells)


def _rows(
    lines: Generator[str, None, None], separator: str, path: Path, max_cells: float
) -> Iterator[NumberedRow]:
    # pandas and pyarrow need rows of one width, and cannot say on which line a row is.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start, num_cells = 1, 0
    try:
        for cells in reader:
            # Only inside a quote does the reader look past a row's last line.
            if cells and inspect.getgeneratorstate(lines) == inspect.GEN_CLOSED:
                raise csv.Error("a cell runs to the end of the file")
            stripped = [cell.strip() for cell in cells]
            if any(stripped) and stripped != ["\x1a"]:  # DOS's end-of-file mark.
                num_cells += len(cells)
                if num_cells > max_cells:
                    raise InputError(f"{path} has more than the limit of {max_cells:,} cells.")
                yield start, stripped
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {start}: {error}. Is a quote left open?") from None


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    while line := file.readline(_MAX_LINE):
        if len(line) == _MAX_LINE:
            raise InputError(f"{path} has a line of over {_MAX_LINE:,} characters.")
        yield line.removeprefix("\ufeff")  # Joined files keep each one's byte-order mark.


def _separator(sample: list[str]) -> str:
    """The separator that splits the most lines into the same number of cells."""

    def agreement(separator: str) -> int:
        try:
            rows = list(csv.reader(sample, delimiter=separator, skipinitialspace=True))
        except csv.Error:
            return 0
        widths = collections.Counter(len(row) for row in rows if len(row) > 1)
        return max(widths.values(), default=0)

    return max(_SEPARATORS, key=agreement)
