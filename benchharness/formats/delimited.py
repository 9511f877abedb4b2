"""Reads a delimited file with pyarrow, as blocks of text cells that know their lines."""

import collections
import contextlib
import csv
import itertools
import math
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from benchharness.errors import InputError
from benchharness.formats.arrow import POOL, as_mask, matches, to_numpy
from benchharness.formats.text import bounded_lines, open_text

_SEPARATORS = "\t;|,"  # The comma last, since it may also be a decimal mark.
_DECLARATION = re.compile(r'"?sep=([!#-~\t])"?\s*', re.IGNORECASE)
_SAMPLE_LINES = 200
_MAX_ROW = 10_000_000
_BLOCK_CHARACTERS = 1_000_000


class Row(NamedTuple):
    line: int
    cells: list[str]


class Block(NamedTuple):
    """Rows of one width. Cells are strings, without the spaces around them."""

    lines: np.ndarray
    cells: pa.Table

    def without(self, cells: Sequence[str]) -> "Block":
        """Drops the rows that begin with `cells`."""
        is_same = np.ones(len(self.lines), bool)
        for column, cell in zip(self.cells.itercolumns(), cells, strict=False):
            is_same &= matches(column, re.escape(cell))
            if not is_same.any():
                return self
        return Block(self.lines[~is_same], self.cells.filter(as_mask(~is_same)))


class DelimitedFile:
    """The caller finds its header among `first_rows`, which may have any widths."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._sample = list(itertools.islice(bounded_lines(file, path, _MAX_ROW), _SAMPLE_LINES))
        if self._sample and (declared := _DECLARATION.fullmatch(self._sample[0])):
            self.separator, self._sample[0] = declared[1], "\n"
        else:
            self.separator = max(_SEPARATORS, key=self._agreement)
        self.first_rows = list(self._rows(self._sample, 1))

    def blocks(
        self,
        start: int,
        width: int,
        header: Sequence[str] = (),
        is_note: Callable[[list[str]], bool] = lambda cells: False,
        max_cells: float = math.inf,
    ) -> Iterator[Block]:
        """The rows from line `start`, but for blank ones, notes and copies of the `header`."""
        # Spreadsheets may end every row with empty cells.
        widths = [len(row.cells) for row in self.first_rows if row.line >= start]
        usual_width, num_cells = max(width, statistics.median_low(widths)), 0
        for block, ragged in self._split(start, usual_width):
            block = block.without([""] * usual_width)
            ragged = [row for row in ragged if row.cells != header and not is_note(row.cells)]
            block = self._evened(block, ragged, width)
            if (num_cells := num_cells + len(block.lines) * width) > max_cells:
                raise InputError(f"{self._path} has more than the limit of {max_cells:,} cells.")
            yield block.without(header) if header else block

    def _split(self, line: int, width: int) -> Iterator[tuple[Block, list[Row]]]:
        """For each stretch of the file, the rows that have this width, and the others."""
        text = "".join(self._sample[line - 1 :])
        while True:
            more = self._file.read(_BLOCK_CHARACTERS)
            more += next(bounded_lines(self._file, self._path, _MAX_ROW), "")
            text = (text + more).replace("\n\ufeff", "\n").removeprefix("\ufeff").removesuffix("\n")
            # An added blank line is the last row, unless a quote is open. That row is read again.
            block, ragged, last_line = _parse(text + "\n\n", self.separator, width, line)
            is_open = '"' in text and last_line - line <= text.count("\n")
            text = text.split("\n", last_line - line)[-1] + "\n" if is_open else ""
            if is_open and (not more or len(text) > _MAX_ROW):
                raise InputError(f"{self._path}, line {last_line}: is a quote left open?")
            yield block, [row for at, rest in ragged for row in self._rows([rest], at)]
            if not more:
                return
            line = last_line

    def _evened(self, block: Block, ragged: list[Row], width: int) -> Block:
        """All rows in order, without the cells beyond `width`, which must be empty."""
        for column in block.cells.columns[width:]:
            for row in np.flatnonzero(~matches(column, ""))[:1]:
                ragged.append(Row(block.lines[row], [c[row].as_py() for c in block.cells.columns]))
        for line, cells in sorted(ragged):
            if len(cells) < width or any(cells[width:]):
                raise InputError(
                    f"{self._path}, line {line}: {len(cells)} cells, but a row must have {width}. "
                    f"It begins with {cells[0]!r:.40}. Correct the row, or delete it."
                )
        table = block.cells.select(range(width))
        if not ragged:
            return Block(block.lines, table)
        others = pa.table(
            [[row.cells[i] for row in ragged] for i in range(width)], table.schema.names
        )
        lines = np.append(block.lines, [row.line for row in ragged])
        return Block(np.sort(lines), pa.concat_tables([table, others]).take(lines.argsort()))

    def _rows(self, lines: list[str], first_line: int) -> Iterator[Row]:
        """Those that are not blank. Unlike pyarrow, `csv` splits rows of any width."""
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        line = first_line
        try:
            for cells in reader:
                cells = [cell.strip() for cell in cells]
                if any(cells) and cells != ["\x1a"]:  # DOS's end-of-file mark.
                    yield Row(line, cells)
                line = first_line + reader.line_num
        except csv.Error as error:
            raise InputError(f"{self._path}, line {line}: {error}. Is a quote left open?") from None

    def _agreement(self, separator: str) -> int:
        """How many of the first rows it splits into the same number of cells."""
        try:
            rows = list(csv.reader(self._sample, delimiter=separator, skipinitialspace=True))
        except csv.Error:
            return 0
        return max(collections.Counter(len(row) for row in rows if row[1:]).values(), default=0)


@contextlib.contextmanager
def open_delimited(path: Path) -> Iterator[DelimitedFile]:
    with open_text(path) as file:
        yield DelimitedFile(file, path)


def _parse(
    text: str, separator: str, width: int, first_line: int
) -> tuple[Block, list[tuple[int, str]], int]:
    """The rows of this width, and the lines and texts of the others. Of the last row, its line."""
    ragged: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        ragged[row.number - 1] = row.text
        return "skip"

    if ' "' in text:  # pyarrow takes a quote after a space for text.
        text = re.sub(rf'(?<![^\n{re.escape(separator)}]) *+("(?:[^"]++|"")*+"?)', r"\1", text)
    content, names = text.encode(), [str(number) for number in range(width)]
    table = pyarrow.csv.read_csv(
        pa.py_buffer(content),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values='"' in text,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), check_utf8=False
        ),
        POOL,
    )
    heights = np.ones(len(table) + len(ragged), np.int64)
    regular = np.delete(np.arange(len(heights)), list(ragged))
    if '"' in text and len(heights) != text.count("\n"):  # Some cells span lines.
        heights[regular] += sum(to_numpy(pc.count_substring(c, "\n")) for c in table.columns)
        heights[list(ragged)] += np.array([row.count("\n") for row in ragged.values()], np.int64)
    lines, last = first_line + heights.cumsum() - heights, len(heights) - 1
    if not text.isascii() or any(space in text for space in ' "\t' if space != separator):
        table = pa.table(
            [pc.utf8_trim_whitespace(c, memory_pool=POOL) for c in table.columns], names
        )
    regular = regular[regular < last]
    others = [(int(lines[number]), row) for number, row in ragged.items() if number < last]
    return Block(lines[regular], table[: len(regular)]), others, int(lines[last])
