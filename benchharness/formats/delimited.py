"""Cuts CSV files and their relatives into cells, whatever separates them."""

import collections
import contextlib
import csv
import inspect
import itertools
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO

from benchharness.errors import InputError
from benchharness.formats.text import open_text

Row = tuple[int, list[str]]
"""A line's number, and its cells without the spaces around them."""

_SEPARATORS = "\t;|,"  # The comma last, since it may also be a decimal mark.
_DECLARATION = re.compile(r'"?sep=([^" \n])"?\s*', re.IGNORECASE)
_SAMPLE_LINES = 200
_MAX_LINE = 10_000_000


def read_rows(path: Path) -> Iterator[Row]:
    """Every row that is not blank."""
    with open_rows(path) as (_, rows):
        yield from rows


@contextlib.contextmanager
def open_rows(path: Path) -> Iterator[tuple[str, Iterator[Row]]]:
    """The separator, which is found from the first lines, and every row that is not blank."""
    with open_text(path) as file:
        lines = _lines(file, path)
        sample = list(itertools.islice(lines, _SAMPLE_LINES))
        if sample and (declared := _DECLARATION.fullmatch(sample[0])):
            separator, sample[0] = declared[1], "\n"
        else:
            separator = _separator(sample)
        yield separator, _rows((line for part in (sample, lines) for line in part), separator, path)


def _rows(lines: Generator[str, None, None], separator: str, path: Path) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            # Only inside a quote does the reader look past a row's last line.
            if cells and inspect.getgeneratorstate(lines) == inspect.GEN_CLOSED:
                raise csv.Error("a cell runs to the end of the file")
            stripped = [cell.strip() for cell in cells]
            if any(stripped) and stripped != ["\x1a"]:  # DOS marked the end of a file so.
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
    """The one that cuts the most lines into the same number of cells."""

    def agreement(separator: str) -> int:
        try:
            rows = list(csv.reader(sample, delimiter=separator, skipinitialspace=True))
        except csv.Error:
            return 0
        widths = collections.Counter(len(row) for row in rows if len(row) > 1)
        return max(widths.values(), default=0)

    return max(_SEPARATORS, key=agreement)
