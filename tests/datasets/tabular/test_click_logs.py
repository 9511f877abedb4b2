"""The conversion by blocks against Python's `csv` and the meaning of each cell."""

import csv
import random
import struct

import pytest

from benchharness import InputError
from benchharness.datasets.tabular import click_cells, click_logs
from benchharness.formats import delimited
from benchharness.formats.text import open_text
from tests.datasets.written_data import write
from tests.datasets.written_workloads import SAVED_AS, as_text, click_rows
from tests.fuzzing.damage import damaged_bytes

ROWS = click_rows(40)
CELLS = [
    *("NA", "n/a", "NoNe", "-", "\\N", "-0", "007", "+5", "0x1F", " 5", "1,234", "1.0", "1e3"),
    *("ABCDEF12", "abc", "İ", "a b", 'a"b', "a\n\nb", "16777217", "9" * 12, "9" * 39, "x" * 70),
]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "_SAMPLE_LINES", 8)
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 1500)


def converted(path):
    return b"".join(click_logs.convert(path))


def row_by_row(path, separator=","):
    """The records, or the first line that is none."""
    records, line = b"", 1
    with open_text(path) as file:
        lines = [text.removeprefix("\ufeff") for text in file]
    reader = csv.reader([*lines, "\n", "end"], delimiter=separator, skipinitialspace=True)
    for cells in reader:
        label, *others = [cell.strip() for cell in cells] or [""]
        if cells == ["end"]:
            return records
        if label or any(others):
            try:
                counts = map(click_cells.read_count, others[:13])
                hashes = map(click_cells.read_category, others[13:39])
                records += struct.pack("<14f26I", click_cells.read_label(label), *counts, *hashes)
            except (ValueError, struct.error):
                return line
            if any(others[39:]) or reader.line_num == len(lines) + 2:
                return line
        line = reader.line_num + 1
    return line


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.sampled("NoNe", "-0", "0x1F", "1,234", "ABCDEF12", "\\u0130", 'a"b', "16777217")
def test_any_cell_gives_the_same_record_or_error(tmp_path, cell):
    for column in (0, 5, 39):
        rows = [list(row) for row in ROWS[:16]]
        rows[12][column] = cell
        path = write(tmp_path / "log", as_text(rows, "\t").encode())
        if (expected := row_by_row(path, "\t")) == 13:
            with pytest.raises(InputError, match=r"line 13: (the label|a count) must be"):
                converted(path)
        else:
            assert converted(path) == expected


@pytest.mark.sampled("25")
@pytest.mark.parametrize("count", [25, 400])
def test_any_damage_gives_the_same_records_or_an_error(tmp_path, count):
    refused = 0
    for seed in range(count):
        rng = random.Random(seed)
        content = SAVED_AS[rng.choice(["all quoted", "spaces", "empty last column", "blank rows"])](
            ROWS
        )
        path = write(tmp_path / "log", content[:4000] + damaged_bytes(content[4000:], rng))
        try:
            records = converted(path)
        except InputError as error:
            refused += 1
            assert "UTF-8" in str(error) or isinstance(row_by_row(path), int), seed
        else:
            assert records == row_by_row(path), seed
    assert 0 < refused < count


def test_a_quoted_cell_may_span_blocks_and_later_lines_keep_their_numbers(tmp_path):
    rows = [*ROWS[:20], [*ROWS[0][:-1], "line\n" * 2000], *ROWS[20:]]
    path = write(tmp_path / "log", as_text(rows).encode())
    assert converted(path) == row_by_row(path)
    with pytest.raises(InputError, match="line 2042: the label"):
        converted(write(path, as_text([*rows, ["2", *ROWS[0][1:]]]).encode()))


@pytest.mark.parametrize("way", ["all quoted", "spaces", "empty last column", "gzipped"])
def test_usual_logs_are_not_read_row_by_row(tmp_path, monkeypatch, way):
    path = write(tmp_path / "log", SAVED_AS[way](ROWS))
    expected = row_by_row(path)
    with delimited.open_delimited(path) as file:
        monkeypatch.setattr(delimited, "csv", None)
        assert sum(len(block.lines) for block in file.blocks(1, 40)) == len(ROWS)
    monkeypatch.undo()
    assert converted(path) == expected
