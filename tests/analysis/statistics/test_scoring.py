import io
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchharness import InputError
from benchharness.analysis.statistics.scoring import read_times, scores, study_times
from benchharness.cli import app
from tests.analysis.support import plan, results, trial


def printed_scores(path, capsys):
    assert app.run(["score", str(path)]) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out), index_col="submission").score


def time_of(manifest, outcome):
    return study_times(results(manifest, outcome), "tune").loc["a", "w"]


def test_the_scores_of_mlcommons_are_reproduced(real_data, capsys):
    expected = pd.read_csv(real_data / "algoperf_scores.csv", index_col="submission").score
    found = printed_scores(real_data / "algoperf_times.csv", capsys)
    pd.testing.assert_series_equal(found, expected, rtol=0, atol=1e-9)


def test_the_score_is_the_area_under_the_profile():
    # 2.5 lies halfway between two of the 100 points, so that the trapezoid rule is exact.
    times = pd.DataFrame({"w": [10, 25, 41, math.inf], "nobody": math.inf})
    assert list(scores(times)) == pytest.approx([0.5, 0.25, 0, 0])


TIMES = st.lists(st.integers(1, 500) | st.just(math.inf), min_size=3, max_size=3)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(TIMES, min_size=1, max_size=5))
def test_scores_equal_a_plain_loop_whatever_the_units_and_the_order(rows):
    def score(row):
        best = [min(column) for column in zip(*rows, strict=True)]
        ratios = [time / least for time, least in zip(row, best, strict=True) if time < math.inf]
        shares = [sum(ratio <= tau for ratio in ratios) / 3 for tau in np.linspace(1, 4, 100)]
        return (sum(shares) - (shares[0] + shares[-1]) / 2) / 99

    times, expected = pd.DataFrame(rows, dtype=float), list(map(score, rows))
    assert list(scores(times)) == pytest.approx(expected)
    assert list(scores((times * [1, 64, 0.5]).iloc[::-1, ::-1])) == pytest.approx(expected[::-1])


def test_the_time_is_that_of_the_first_report_on_target_not_of_the_best():
    assert time_of(plan(value=1), lambda *_: trial(2, 1, 0)) == 20
    assert time_of(plan(value=1, mode="above"), lambda *_: trial(0, 1, 2)) == 20


def test_the_median_over_repeats_includes_misses():
    def outcome(algorithm, point, seed):
        return trial(*[9] * (seed // 100 + point), 0 if seed < 300 else 9)

    assert time_of(plan(value=1, repeats=5), outcome) == 30


def test_a_target_met_just_after_the_time_budget_is_a_miss():
    assert time_of(plan(value=1, max_train_secs=19.9), lambda *_: trial(2, 1)) == math.inf
    assert time_of(plan(value=1, max_train_secs=20), lambda *_: trial(2, 1)) == 20


def test_workloads_that_were_not_run_are_misses_with_a_warning(tmp_path, capsys):
    (tmp_path / "t.csv").write_text("name,w,x,y,z\n=a,1,1,,\nb,5,5,5,5\n")
    with pytest.warns(UserWarning, match="=a has no time on 2 of 4 workloads"):
        assert printed_scores(tmp_path / "t.csv", capsys).to_dict() == {"'=a": 0.5, "b": 0.5}


@pytest.mark.parametrize(
    "content",
    [
        b"name,w,x\nNA,1234.5,inf\n007,2,3",
        b"x,w,Submission\ninf,1234.5,NA\n3,2,007",
        b",submission,w,x\n0,NA,1234.5,inf\n1,007,2,3",
        b"name,w,Notes,x,team\nNA,1234.5,2 reruns,inf,Acme\n007,2,,3,",
        b"name,w,x,comment\nNA,1234.5,inf,\n007,2,3,",
        b"sep=;\nname;w;x\nNA;1 234,5;inf\n007;2;3",
        b"\xef\xbb\xbfname;w;x\r\nNA;1.234,5;Inf\r\n;;\r\n007;2;3\r\n",
        'Times,,\n\n,w,x\nNA,"1,234.5",\u221e\n007, 2, 3\n'.encode(),
        "name\tw\tx\t\nNA\t1234.5\tinf\t\n007\t2\t3\t\n".encode("utf-16"),
    ],
)
def test_times_are_read_as_spreadsheets_save_them(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content)
    expected = {"w": {"NA": 1234.5, "007": 2}, "x": {"NA": math.inf, "007": 3}}
    assert read_times(tmp_path / "t.csv").to_dict() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("name,w\n", "a row of times"),
        ("name,w\na,fast\n", "line 2, column w: 'fast' is not a number"),
        ("name,w\na,-1\n", "line 2: times must be above 0"),
        ("name,w\na,1\na,2\n", "line 3: a is there twice"),
        ("name,w\na,1\nTotal,1\n", "line 3: Total would count as a submission"),
        ("name,w,Total\na,1,1\n", "Total would count as a workload"),
        ("name,w,seed\na,1,7\n", "seed would count as a workload"),
        ("name,Overall Rank,w\na,1,7\n", "Overall Rank would count as a workload"),
        ("name,w,run_id\na,1,7\n", "run_id would count as a workload"),
        ("name,w,Platz\na,9,2\nb,8,1\nc,11,4\nd,10,3\n", "Platz would count.* ranks the rows"),
        ("name,w,x\na,1,DNF\nb,2,timed out\n", "column x: 'DNF' is not a number"),
        ("name,w,x\na,1,12 h\nb,2,slow\n", "column x: '12 h' is not a number"),
        ("name,w,x\na,1,about 12\nb,2,under 9\n", "column x: 'about 12' is not a number"),
        ("a,120,inf\nb,100,900\n", "begins with the times of a"),
        ('name,w,x\na,1,2\n"b,1,2\nc,1,2\n', "line 3: is a quote left open"),
        ("w,x\n120,inf\n100,900\n", "the first column, w, holds numbers"),
        ("name,w\na,1 2\n", "'1 2' is not a number"),
        ("name;w;x;y\na;1,5;2,5;3.5\n", "'3.5' is not a number.* decimal mark ','"),
        ("name,w,w\na,1,2\n", "two columns named w"),
        ("name,w,x\na,1,2,3\n", "line 2: 4 cells, but a row must have 3"),
        ("name;w\na;1.234\n", "could be a fraction or thousands"),
    ],
)
def test_a_wrong_file_of_times_is_refused(tmp_path, content, message):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_times(tmp_path / "t.csv")


@pytest.mark.filterwarnings("ignore:.*has no time")
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.text('ab1.,;\t\n"-e', max_size=25))
def test_any_text_gives_scores_or_an_input_error(tmp_path_factory, text):
    (file := tmp_path_factory.getbasetemp() / "any.csv").write_text(text)
    try:
        times = read_times(file)
    except InputError:
        return
    assert scores(times).between(0, 1 + 1e-12).all()
