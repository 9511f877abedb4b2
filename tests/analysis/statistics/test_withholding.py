"""Runs that cannot be compared fairly get no verdict, and the report says why."""

import dataclasses
import json

import pytest

from benchharness.analysis.report.latex import paper_to_latex
from benchharness.analysis.report.study_page import study_page
from tests.analysis.support import compared, plan, results, trial, write_study


def a_is_better(algorithm, point, seed, reports=4, **metadata):
    """It ends lower, and gets to 5 one report sooner."""
    final = ord(algorithm) - ord("a") + seed % 7 / 100
    return trial(final if algorithm == "a" else 9, *[final] * (reports - 1), **metadata)


@pytest.mark.parametrize(
    ("reason", "option"),
    [
        ("max_train_secs", "max_train_secs"),
        ("patience", "early_stopping_patience"),
        ("target", "early_stopping_target_value"),
    ],
)
def test_final_values_from_the_middle_of_a_schedule_get_no_verdict(reason, option):
    def outcome(algorithm, point, seed):
        is_cut = (algorithm, seed) == ("b", 1001)
        return a_is_better(algorithm, point, seed, 2 if is_cut else 4, stop_reason=reason)

    page = study_page(results(plan(), outcome))
    why = f"{option} cut the schedule of b short, as early as step 20 of 40"
    assert page.verdicts["w"] == f"No verdict, because {why}."
    assert [row["Result"] == "withheld" for row in page.paper_table.rows] == [False, True]
    assert "cut the schedule" in paper_to_latex(dataclasses.replace(page, methods=""), {})
    assert compared(plan(objective="steps", value=5), outcome)[0].verdict == "a"


def test_a_hopeless_tuning_trial_that_patience_ended_withholds_nothing():
    def outcome(algorithm, point, seed):
        return trial(9, stop_reason="patience") if point else a_is_better(algorithm, point, seed)

    assert compared(plan(), outcome)[0].verdict == "a"


def test_many_algorithms_that_were_cut_short_are_not_ranked():
    def outcome(*key):
        return a_is_better(*key, 2, stop_reason="max_train_secs")

    page = study_page(results(plan("fedcba"), outcome))
    assert "Ranking" not in [plot.title for plot in page.plots]
    assert [row["Algorithm"] for row in page.summaries[0].rows] == list("fedcba")


def test_only_algorithms_that_were_evaluated_on_the_same_samples_are_compared():
    def outcome(algorithm, point, seed):
        metadata, reports = a_is_better(algorithm, point, seed)
        return metadata, reports.assign(**{"test/num_examples": 256 if algorithm == "c" else 64})

    rows = compared(plan("abc"), outcome)
    assert [row.verdict for row in rows] == ["a", "undecided", "undecided"]
    assert "different samples of test, of 64 to 256 examples" in rows[1].withheld


@pytest.mark.parametrize("key", ["devices", "cores"])
def test_times_from_different_hardware_get_no_verdict_and_steps_do(key):
    def outcome(algorithm, point, seed):
        return a_is_better(algorithm, point, seed, **{key: ord(algorithm)})

    [by_time], [by_steps] = (
        compared(plan(objective=objective, value=5), outcome) for objective in ("time", "steps")
    )
    assert by_time.withheld.startswith("the retests ran on different")
    assert by_steps.verdict == "a"


@pytest.mark.parametrize(("overlap", "verdict"), [(0, "a"), (0.5, "undecided")])
def test_nor_do_times_of_retests_that_ran_side_by_side(tmp_path, overlap, verdict):
    write_study(tmp_path, manifest := plan(objective="time", value=5), a_is_better)
    study = results(manifest, a_is_better, tmp_path)
    for start, run in enumerate(study.runs):
        place = {"host": "h", "gpus": "", "began": start, "ended": start + 1 + overlap}
        (run.record.path / "placement.json").write_text(json.dumps(place))
    assert list(study_page(study).tables["comparisons"].verdict) == [verdict]
