"""The line that `compare` ends with."""

import math

import pandas as pd
import pytest

from benchharness.comparing.text import verdicts


@pytest.mark.parametrize(
    ("high", "extrapolated", "in_time", "expected"),
    [
        (9, False, 3, "6.00 (4.00 to 9.00) in data, and 3.00 in time."),
        (9, False, math.nan, "6.00 (4.00 to 9.00) in data, and unknown in time."),
        (math.inf, True, 3, "more than 4.00 in data, and more than 2.00 in time."),
        (
            9,
            True,
            3,
            "6.00 (4.00 to 9.00) in data by extrapolation, "
            "and 3.00 (2.00 to 4.50) in time by extrapolation.",
        ),
    ],
)
def test_a_speedup_is_given_in_data_and_in_time(high, extrapolated, in_time, expected):
    row = {"algorithm": "b", "withheld": "", "speedup": 6.0, "ci_low": 4.0, "ci_high": high}
    row |= {"extrapolated": extrapolated, "speedup_by_time": in_time}
    assert list(verdicts(pd.DataFrame([row]), "a")) == [f"Speed-up of b over a: {expected}"]
