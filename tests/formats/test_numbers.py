from math import inf, nan

import numpy as np
import pyarrow as pa
import pytest

from benchharness.formats.numbers import evident_mark, parse_numbers


@pytest.mark.parametrize(
    ("cell", "with_dot", "with_comma"),
    [
        ("12", 12, 12),
        ("1,234", 1234, 1.234),
        ("0,234", nan, 0.234),
        ("1,2", nan, 1.2),
        ("1.234,5", nan, 1234.5),
        ("1'234.5", 1234.5, nan),
        ("\N{MINUS SIGN}.5e1", -5, nan),
        ("0.30000000000000004", 0.1 + 0.2, nan),
        ("+5.", 5, nan),
        ("+1 000e+2", 1e5, 1e5),
        ("1e999", inf, inf),
        ("1e", nan, nan),
        ("1_0", nan, nan),
        ("inf", nan, nan),
        ("0x1F", nan, nan),
        ("1 2", nan, nan),
        ("", nan, nan),
    ],
)
def test_a_cell_is_read_under_each_decimal_mark(cell, with_dot, with_comma):
    found = [parse_numbers(pa.chunked_array([[cell]]), mark)[0] for mark in ".,"]
    np.testing.assert_equal(found, [with_dot, with_comma])


def test_only_cells_that_fit_one_mark_decide():
    assert evident_mark([]) is evident_mark([pa.chunked_array([["1,234", "7", "a.b"]])]) is None
    assert evident_mark([pa.chunked_array([["1.234", "1.234", "0,5"]])]) == ","
    assert evident_mark([pa.chunked_array([["1.234"] * 5000, ["0,5"]])]) == ","
