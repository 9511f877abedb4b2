"""Edits after a report mark a study as exploratory, and `--confirm` retests it on new seeds."""

import shutil

import pandas as pd
import pytest

import benchharness as bh
from benchharness.cli import app
from benchharness.cli.study_progress import StudyProgress
from benchharness.plan.manifest import read_manifest
from benchharness.studies import progress
from benchharness.studies.sweep import SweepOptions, sweep
from tests.studies.support import RATE, STUDY, planned, run_phases, study_file

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("blank_plots")]

MOVED = {"search_space": {RATE: {"min": 0.1, "max": 2}}}
A, B = STUDY["algorithms"].values()
W = STUDY["workloads"]["w"]


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reported")
    bh.run_study(study_file(folder), folder / "out")
    return folder / "out"


@pytest.mark.parametrize(
    ("changes", "edits"),
    [
        ({"description": "Other words."}, []),
        ({"workloads": {"w": W, "another": W}}, []),
        ({"algorithms": {"b": B, "a": A}}, []),
        ({"w": {"target": {"metric": "valid/error_rate"}}}, ["target.metric of w changed"]),
        ({"w": {"target": {"margin": 0}}}, ["target.margin of w changed"]),
        (
            {"w": {"target": {"objective": "steps", "value": 2}}},
            ["target.value of w changed", "target.objective of w changed"],
        ),
        ({"candidate": "a"}, ["the candidate changed"]),
        ({"a": MOVED}, ["the search for a on w changed"]),
        ({"num_trials": 1}, ["the search for a and b on w changed"]),
        ({"num_trials": 3}, ["only a got more tuning trials on w"]),  # b lists two points.
        ({"algorithms": {"a": A, "c": B}}, ["c was added", "b was removed"]),
        ({"workloads": {"another": W}}, ["the workload w was removed"]),
    ],
)
def test_an_edit_after_a_report_is_recorded(reported, tmp_path, changes, edits):
    manifest = planned(study_file(tmp_path, **changes), reported).manifest
    assert (list(manifest.edits), manifest.exploratory) == (edits, bool(edits))


def test_an_edit_before_any_report_is_not(reported, tmp_path):
    of_a_report = shutil.ignore_patterns("report.html", "summary.csv")
    shutil.copytree(reported, out := tmp_path / "out", ignore=of_a_report)
    assert not planned(study_file(tmp_path, a=MOVED), out).manifest.exploratory


def test_deleting_an_algorithms_trials_after_a_report_is_an_edit(reported, tmp_path):
    shutil.copytree(reported, out := tmp_path / "out")
    shutil.rmtree(out / "trials" / "w" / "a")
    edits = planned(study_file(tmp_path), out).manifest.edits
    assert edits == ("the trials of a on w were deleted",)


def test_each_confirmation_searches_and_retests_anew_and_is_counted(reported, tmp_path, capsys):
    shutil.copytree(reported, out := tmp_path / "out")
    path = study_file(tmp_path, a=MOVED)
    run_phases(path, out)
    assert read_manifest(out).exploratory and app.run(["report", str(out)]) == 0
    before = pd.read_csv(out / "trials.csv")
    assert app.run(["sweep", str(path), f"--experiment_dir={out}", "--confirm"]) == 0
    assert "confirmation" in capsys.readouterr().out
    after = pd.read_csv(out / "trials.csv")
    assert set(after.status) == {"done", "diverged"} and len(after) == len(before)
    assert not set(before.rng_seed) & set(after.rng_seed)
    assert not set(before.query("algorithm == 'a'")[RATE]) & set(after[RATE])
    assert run_phases(path, out) == 0

    assert run_phases(path, out, confirm=True) == 8  # Both phases have it, as in job arrays.
    manifest = read_manifest(out)
    assert (manifest.confirmations, manifest.exploratory, len(manifest.edits)) == (2, False, 1)
    assert not {*before.rng_seed, *after.rng_seed} & set(manifest.retest_seeds[0])
    assert planned(study_file(tmp_path), out).manifest.exploratory


def test_there_is_nothing_to_confirm_without_a_report(tmp_path):
    with pytest.raises(bh.InputError, match="has no report to confirm"):
        bh.run_study(study_file(tmp_path), tmp_path / "out", confirm=True)


def test_each_raise_of_num_trials_after_a_report_is_disclosed(tmp_path):
    for count in (1, 2, 2, 3):
        path = study_file(tmp_path, algorithms={"a": A}, num_trials=count, num_seeds=1)
        run_phases(path, tmp_path / "out")
        (tmp_path / "out" / "report.html").touch()
    assert read_manifest(tmp_path / "out").earlier_num_trials == (1, 2)


def test_the_time_left_counts_the_rounds_and_the_retest_to_come(tmp_path, monkeypatch, capsys):
    minutes = iter(range(0, 6000, 60))
    monkeypatch.setattr(progress, "monotonic", lambda: next(minutes))
    path = study_file(tmp_path, search="adaptive", num_trials=5, num_seeds=3, algorithms={"a": A})
    sweep(path, tmp_path / "out", SweepOptions(), StudyProgress())
    lines = capsys.readouterr().err.splitlines()
    first = next(line for line in lines if line.startswith("tune 1/5  w: a: done"))
    assert first.endswith("about 7 min left)")
