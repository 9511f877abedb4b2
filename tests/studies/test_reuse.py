"""Finished trials of another study are copied, and only if they are the same trials."""

import json
import shutil

import pandas as pd
import pytest

from benchharness.analysis.report.writing import write_report
from tests.studies.planning.test_bracketing import predicted, results, run, study, without_plots
from tests.studies.support import Counter

__all__ = ["without_plots"]


@pytest.fixture
def first(tmp_path):
    (tmp_path / "data").write_text("one")
    keys = {"data_file": str(tmp_path / "data")}
    run(study({"fast": 1.5}, keys), tmp_path / "runs" / "first")
    return keys


def reused(report):
    trials = report.tables["trials"]
    return trials.groupby("algorithm").reused.mean().to_dict()


def test_a_second_candidate_trains_no_trial_of_the_baseline_again(tmp_path, first):
    document, runs = study({"other": 1.8}, first), tmp_path / "runs"
    told = predicted(document, runs / "second", reuse=(runs,))
    assert reused(run(document, runs / "second", counter := Counter(), reuse=(runs,))) == {
        "slow": 1,
        "other": 0,
    }
    assert counter.count == 12 == sum(item.count for item in told.items)
    shutil.rmtree(runs / "first")
    assert reused(write_report([runs / "second"]))["slow"] == 1
    run(document, tmp_path / "alone")
    assert results(runs / "second") == results(tmp_path / "alone")


@pytest.mark.parametrize("change", ["data", "setting", "seed", "harness", "id"])
def test_nothing_is_reused_after_a_change(tmp_path, first, change):
    if change == "data":
        (tmp_path / "data").write_text("two")
    for file in tmp_path.rglob("placement.json") if change in ("harness", "id") else ():
        file.write_text(json.dumps(json.loads(file.read_text()) | {change: "other"}))
    keys = first | ({"hparam_overrides": {"size": 2}} if change == "setting" else {})
    document = study(
        {"fast": 1.5}, keys, seed=int(change == "seed"), reuse=[str(tmp_path / "runs")]
    )
    assert reused(run(document, tmp_path / "second")) == {"slow": 0, "fast": 0}


def test_a_damaged_or_unfinished_trial_runs_again(tmp_path, first):
    source = tmp_path / "runs" / "first"
    before = results(source)
    cut, unfinished = pd.read_csv(source / "trials.csv").trial_dir[:2]
    (source / cut / "measurements.csv").write_text("global_step,valid/loss\n")
    (source / unfinished / "meta_data.json").write_text('{"status": "incomplete"}')
    run(study({"fast": 1.5}, first), tmp_path / "second", counter := Counter(), reuse=(source,))
    assert counter.count == 2 and results(tmp_path / "second") == before
