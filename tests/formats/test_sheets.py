import pandas as pd
import pytest

from benchharness import InputError
from benchharness.formats import delimited
from benchharness.formats.sheets import read_data_sheet, read_results_sheet, to_csv
from tests.datasets.written_data import write

READERS = [read_results_sheet, lambda path: read_data_sheet(path, "Y", "target_column")]


@pytest.mark.parametrize("read", READERS)
def test_rows_keep_their_lines_past_titles_blanks_and_quoted_breaks(tmp_path, read):
    sheet = read(write(tmp_path / "a", b'Title\n\nx,y\n"a\nb" , 1\n\nx,y\nc, "2,5"\n'))
    columns = {name: list(map(str, cells)) for name, cells in sheet.columns.items()}
    assert (columns, list(sheet.lines)) == ({"x": ["a\nb", "c"], "y": ["1", "2,5"]}, [4, 8])


@pytest.mark.parametrize("read", READERS)
def test_a_short_row_is_not_taken_for_one_with_empty_cells(tmp_path, read):
    with pytest.raises(InputError, match="line 3: 2 cells, but a row must have 3"):
        read(write(tmp_path / "a", b"x,y,z\n1,2,\n1,2\n"))


@pytest.mark.parametrize("block", [1, 25, 10_000])
def test_rows_and_lines_do_not_depend_on_where_blocks_end(tmp_path, monkeypatch, block):
    monkeypatch.setattr(delimited, "_SAMPLE_LINES", 3)
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", block)
    rows = 'a,1\n"b\n\n""c""",2,,\n\ufeffx,y\n,,,\n5" d, "e, ""f\ng"\n# note\n'
    path = write(tmp_path / "a", f"x,y\n{rows * 5}\x1a".encode())
    sheet = read_results_sheet(path)
    assert sheet.columns["x"].tolist() == ["a", 'b\n\n"c"', '5" d'] * 5
    assert sheet.columns["y"].tolist() == ["1", "2", 'e, "f\ng'] * 5
    assert list(sheet.lines) == [9 * copy + line for copy in range(5) for line in (2, 3, 8)]
    with pytest.raises(InputError, match="line 47: is a quote left open"):
        read_results_sheet(write(path, f'x,y\n{rows * 5}a,"1\nb,2\n'.encode()))


@pytest.mark.parametrize("read", READERS)
def test_a_value_past_the_header_is_refused_where_rows_end_in_empty_cells(tmp_path, read):
    with pytest.raises(InputError, match="line 4: 4 cells, but a row must have 3"):
        read(write(tmp_path / "a", b"x,y,z\n1,2,3,\n3,4,5,\n5,6,7,8\n"))


def test_a_result_in_a_column_without_a_name_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 2: a value is in a column that has no name"):
        read_results_sheet(write(tmp_path / "a", b"w,x,,y,z\n1,2,3,4,5\n"))


def test_written_text_is_never_a_formula():
    table = pd.DataFrame({"=a": ["@b"], "n": [-1], "sizes": [[1, 2]]})
    assert to_csv(table) == "'=a,n,sizes\n'@b,-1,\"[1, 2]\"\n"
