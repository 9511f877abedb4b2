import pandas as pd
import pytest

from benchharness import InputError
from benchharness.formats.sheets import read_data_sheet, read_results_sheet, to_csv
from tests.datasets.written_data import write

READERS = [read_results_sheet, lambda path: read_data_sheet(path, "Y", "target_column")]


@pytest.mark.parametrize("read", READERS)
def test_rows_keep_their_lines_past_titles_blanks_and_quoted_breaks(tmp_path, read):
    sheet = read(write(tmp_path / "a", b'Title\n\nx,y\n"a\nb" , 1\n\nx,y\nc, "2,5"\n'))
    columns = {name: cells.tolist() for name, cells in sheet.columns.items()}
    assert (columns, sheet.lines) == ({"x": ["a\nb", "c"], "y": ["1", "2,5"]}, [4, 8])


@pytest.mark.parametrize("read", READERS)
def test_a_short_row_is_not_taken_for_one_with_empty_cells(tmp_path, read):
    with pytest.raises(InputError, match="line 3: 2 cells, but the header has 3"):
        read(write(tmp_path / "a", b"x,y,z\n1,2,\n1,2\n"))


def test_a_result_in_a_column_without_a_name_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 2: a value is in a column that has no name"):
        read_results_sheet(write(tmp_path / "a", b"w,x,,y,z\n1,2,3,4,5\n"))


def test_written_text_is_never_a_formula():
    table = pd.DataFrame({"=a": ["@b"], "n": [-1], "sizes": [[1, 2]]})
    assert to_csv(table) == "'=a,n,sizes\n'@b,-1,\"[1, 2]\"\n"
