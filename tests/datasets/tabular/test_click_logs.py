"""The fast reader of blocks against the reader of rows, which defines the result."""

import random

import pytest

from benchharness import InputError
from benchharness.datasets.tabular import click_columns, click_logs
from benchharness.formats import delimited
from benchharness.formats.text import open_text
from tests.datasets.tabular.test_criteo import HEADER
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


def outcome(records):
    try:
        return b"".join(records)
    except InputError as error:
        return str(error)


def row_by_row(path):
    log = click_logs._Log(path)
    with delimited.open_rows(path) as (_, rows):
        yield from (log.record(*row) for row in rows)


@pytest.mark.parametrize("cell", CELLS)
def test_any_cell_gives_the_same_record_or_error(tmp_path, cell):
    for column in (0, 5, 39):
        rows = [list(row) for row in ROWS]
        rows[25][column] = cell
        path = write(tmp_path / "log", as_text(rows, "\t").encode())
        assert outcome(click_logs.convert(path)) == outcome(row_by_row(path))


def test_any_damage_gives_the_same_records_or_error(tmp_path):
    kinds = set()
    for seed in range(200):
        rng = random.Random(seed)
        way = rng.choice(["all quoted", "columns reversed", "empty last column", "blank rows"])
        content = SAVED_AS[way]([HEADER, *ROWS])
        path = write(tmp_path / "log", content[:3000] + damaged_bytes(content[3000:], rng))
        expected = outcome(row_by_row(path))
        assert outcome(click_logs.convert(path)) == expected, seed
        kinds.add(type(expected))
    assert kinds == {bytes, str}


def test_a_quoted_cell_may_span_blocks_and_later_lines_keep_their_numbers(tmp_path):
    rows = [*ROWS[:20], [*ROWS[0][:-1], "line\n" * 2000], *ROWS[20:]]
    path = write(tmp_path / "log", as_text(rows).encode())
    assert b"".join(click_logs.convert(path)) == b"".join(row_by_row(path))
    write(path, as_text([*rows, ["2", *ROWS[0][1:]]]).encode())
    assert "line 2042: the label" in outcome(click_logs.convert(path))


@pytest.mark.parametrize("way", ["all quoted", "spaces", "empty last column", "gzipped"])
def test_usual_logs_are_not_read_row_by_row(tmp_path, way):
    path = write(tmp_path / "log", SAVED_AS[way](ROWS))
    with open_text(path) as file:
        records = click_columns.records_of("".join(file), ",", range(40), 40)
    assert records == b"".join(row_by_row(path))
