"""An edited `measurements.csv` gives the same results, or is refused."""

import pandas as pd
import pytest

import benchharness as bh
from benchharness.cli import app
from benchharness.plan.manifest import read_manifest
from benchharness.results.records import read_record
from benchharness.results.study_results import load_results
from tests.analysis.support import plan, trial, write_study

HARMLESS = {
    "sorted": lambda rows: rows[::-1],
    "empty row": lambda rows: [*rows, ",,,\n"],
    "row of means": lambda rows: [*rows, ",20,5,5\n"],
    "row twice": lambda rows: [*rows, rows[0]],
}
HARMFUL = {
    "ends at step 20, not 30": lambda rows: rows[:-1],
    "ends at step 40, not 30": lambda rows: [*rows, "40,40,0,0\n"],
    "no row for step 20": lambda rows: rows[::2],
    "different rows for step 30": lambda rows: [*rows, "30,30,0,0\n"],
    "2 cells, but a row must have 4": lambda rows: [*rows[:-1], "30,30\n"],
    "is missing or has no rows": lambda rows: [],
}


@pytest.fixture
def file(tmp_path):
    """That of the best point, which only its last row shows to be the best."""
    about = {"global_step": 30, "run_options": {"eval_frequency": 10}}
    write_study(tmp_path, plan(), lambda _, point, seed: trial(9 - point, 5, 1 + point, **about))
    return tmp_path / "trials/w/a/p0-0/measurements.csv"


def edit(file, change):
    header, *rows = file.read_text().splitlines(keepends=True)
    file.write_text("".join([header, *change(rows)]))


@pytest.mark.parametrize("name", HARMLESS)
def test_an_edit_that_keeps_every_row_changes_nothing(tmp_path, file, name):
    before = bh.load_measurements(tmp_path)
    edit(file, HARMLESS[name])
    pd.testing.assert_frame_equal(bh.load_measurements(tmp_path), before, check_dtype=False)
    [selected] = load_results(tmp_path, read_manifest(tmp_path)).workloads[0].entries[0].selected
    assert (selected.point.id, selected.final("valid/loss")) == ("p0", 1)


@pytest.mark.parametrize("message", HARMFUL)
def test_lost_or_foreign_rows_are_refused(tmp_path, file, message, capsys):
    edit(file, HARMFUL[message])
    with pytest.raises(bh.InputError, match=f"p0-0.*{message}"):
        bh.load_measurements(tmp_path)
    assert app.run(["report", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("lose", [lambda file: file.unlink(), lambda file: file.write_text("")])
def test_a_missing_or_empty_file_is_blamed_on_its_trial(tmp_path, file, lose, capsys):
    lose(file)
    assert app.run(["report", str(tmp_path)]) == 2
    assert f"the trial {file.parent} has finished, but its" in capsys.readouterr().err


def test_the_training_and_evaluation_rows_of_a_step_are_merged(tmp_path):
    (tmp_path / "measurements.csv").write_text(
        "global_step,loss,validation/loss,preemption_count\n"
        "1,,0.9,0\n1,2.5,,\n100,1.5,,\n100,,0.4,0\n200,1.0,,\n"
    )
    table = bh.load_measurements(tmp_path)[["global_step", "loss", "validation/loss"]]
    assert table.fillna(0).values.tolist() == [[1, 2.5, 0.9], [100, 1.5, 0.4], [200, 1.0, 0]]
    assert list(map(read_record(tmp_path).last, ("global_step", "validation/loss"))) == [100, 0.4]


def test_a_row_from_before_a_preemption_does_not_fill_the_later_one(tmp_path):
    (tmp_path / "measurements.csv").write_text(
        "global_step,valid/loss,preemption_count\n1,0.9,0\n1,,1\n"
    )
    assert bh.load_measurements(tmp_path)["valid/loss"].isna().tolist() == [True]
