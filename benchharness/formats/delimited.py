"""Splits a delimited file into rows of cells, and finds its separator."""

import collections
import contextlib
import csv
import inspect
import io
import itertools
import math
import re
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, TypeVar

from benchharness.errors import InputError
from benchharness.formats.text import bounded_lines, open_text

T = TypeVar("T")

NumberedRow = tuple[int, list[str]]
"""A line's number, and its cells without the spaces around them."""

_SEPARATORS = "\t;|,"  # The comma last, since it may also be a decimal mark.
_DECLARATION = re.compile(r'"?sep=([^" \n])"?\s*', re.IGNORECASE)
_SAMPLE_LINES = 200
_MAX_LINE = 10_000_000
_BLOCK_CHARACTERS = 320_000


@contextlib.contextmanager
def open_rows(
    path: Path, max_cells: float = math.inf
) -> Iterator[tuple[str, Iterator[NumberedRow]]]:
    """The separator, which is found from the first lines, and every row that is not blank."""
    with open_text(path) as file:
        lines = bounded_lines(file, path, _MAX_LINE)
        separator, sample = _start(lines)
        all_lines = (line for part in (sample, lines) for line in part)
        yield separator, _rows(all_lines, separator, path, max_cells)


class Blocks:
    """Gives blocks of whole lines to a faster parser, which may take only the regular ones.

    For any other block, `rows` gives what `open_rows` would.
    """

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self.separator, sample = _start(bounded_lines(file, path, _MAX_LINE))
        self._texts = itertools.chain(["".join(sample)], iter(self._read_block, ""))
        self._ahead: collections.deque[tuple[str, Future]] = collections.deque()
        self._block, self._first_line, self._num_lines = "", 1, 0

    def parsed(self, parse: Callable[[str], T], threads: int) -> Generator[T, None, None]:
        """`parse` of each block, in threads. The first comes alone, since it may hold a header."""
        with ThreadPoolExecutor(threads) as pool:
            depth = 1
            while True:
                texts = itertools.islice(self._texts, depth - len(self._ahead))
                self._ahead.extend((text, pool.submit(parse, text)) for text in texts)
                if not self._ahead:
                    return
                self._block, result = self._ahead.popleft()
                self._num_lines = _count_lines(self._block)
                yield result.result()
                self._first_line, depth = self._first_line + self._num_lines, threads + 1

    def rows(self) -> Iterator[NumberedRow]:
        """Those of the current block. If a quoted cell runs past its end, the next one joins it."""

        def lines() -> Generator[str, None, None]:
            block = self._block
            while block:
                yield from bounded_lines(io.StringIO(block), self._path, _MAX_LINE)
                block = self._ahead.popleft()[0] if self._ahead else next(self._texts, "")
                self._num_lines += _count_lines(block)

        def is_end(num_lines: int) -> bool:
            return num_lines == self._num_lines

        return _rows(lines(), self.separator, self._path, math.inf, self._first_line, is_end)

    def _read_block(self) -> str:
        return self._file.read(_BLOCK_CHARACTERS) + self._file.readline(_MAX_LINE)


def _count_lines(text: str) -> int:
    return text.count("\n") + (text[-1:] not in ("", "\n"))


def _start(lines: Iterator[str]) -> tuple[str, list[str]]:
    """The separator, and the lines that were read to find it."""
    sample = list(itertools.islice(lines, _SAMPLE_LINES))
    if sample and (declared := _DECLARATION.fullmatch(sample[0])):
        return declared[1], ["\n", *sample[1:]]
    return _separator(sample), sample


def _rows(
    lines: Generator[str, None, None],
    separator: str,
    path: Path,
    max_cells: float,
    first_line: int = 1,
    is_end: Callable[[int], bool] = lambda num_lines: False,
) -> Iterator[NumberedRow]:
    # pandas and pyarrow need rows of one width, and cannot say on which line a row is.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start, num_cells = first_line, 0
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
            if is_end(reader.line_num):
                break
            start = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {start}: {error}. Is a quote left open?") from None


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
