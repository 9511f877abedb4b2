"""Selection, verdicts and warnings, on studies with a known answer."""

import dataclasses
import json
import math

import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

from benchharness.analysis.report.plots.charts import draw_curves
from benchharness.analysis.report.plots.study_plots import seeds_and_differences
from benchharness.analysis.report.study_page import study_page
from benchharness.analysis.statistics.fairness import warnings_about
from tests.analysis.support import compared, plan, results, trial, write_study


def a_is_lower(algorithm, point, seed):
    return trial({"a": 1, "b": 2, "c": 2}[algorithm] + 0.01 * (seed * ord(algorithm) % 5))


def selected(manifest, *trials):
    entry = results(manifest, lambda _, point, seed: trials[point]).workloads[0].entries[0]
    return [run.point.id for run in entry.selected]


def test_selection_never_looks_at_the_test_split():
    assert selected(plan(), trial(2, test=0), trial(1, test=9)) == ["p1"]
    assert selected(plan(mode="above"), trial(2, test=0), trial(1, test=9)) == ["p0"]


@pytest.mark.parametrize("objective", ["final", "steps", "time"])
@pytest.mark.parametrize("bad", [trial(0, status="diverged"), trial(0, math.nan)])
def test_a_diverged_trial_is_never_the_best_and_is_listed_as_diverged(objective, bad):
    manifest, trials = plan(value=0.5, objective=objective), [bad, trial(3, 2)]
    assert selected(manifest, *trials) == ["p1"]
    table = study_page(results(manifest, lambda _, point, seed: trials[point])).tables["trials"]
    assert list(table.status[:2]) == ["diverged", "done"]


def test_selection_follows_the_objective_and_ties_go_to_the_best_final_value():
    trials = trial(9, 9, 0), trial(9, 1, 0.9), trial(9, 1, 0.5), trial(9, 9, 1, seconds=1)
    for objective, best in {"final": "p0", "steps": "p2", "time": "p3"}.items():
        assert selected(plan(trials=4, value=1, objective=objective), *trials) == [best]


def test_the_verdict_uses_the_test_metric_of_the_retest_alone():
    def outcome(algorithm, point, seed):
        flattering, honest = ord(algorithm), -ord(algorithm) + 0.01 * (seed * ord(algorithm) % 3)
        return trial(flattering, test=honest if seed >= 1000 else 100 * flattering)

    [row] = compared(plan(), outcome)
    assert (row.verdict, row.measure) == ("b", "test/loss")
    assert row.difference == pytest.approx(1, abs=0.02)
    assert compared(plan(mode="above"), outcome)[0].verdict == "a"


def test_a_miss_or_a_divergence_counts_as_the_shared_budget():
    def outcome(algorithm, point, seed):
        if algorithm == "a" or seed < 1000:
            return trial(9, 0, 0, 0)
        return trial(0, status="diverged") if seed % 2 else trial(9, 9, 9, 9)

    manifest = plan(value=1, objective="steps")
    [row] = compared(manifest, outcome)
    assert (row.difference, row.budget, row.verdict) == (-20, 40, "a")
    summary = study_page(results(manifest, outcome)).tables["summary"]
    assert (list(summary.num_hits), list(summary.num_diverged)) == ([6, 0], [0, 3])


def test_a_miss_does_not_win_by_ending_sooner():
    def outcome(algorithm, point, seed):
        return trial(9, 9, seconds=1) if algorithm == "a" else trial(9, 0, seconds=10)

    [row] = compared(plan(value=1, objective="time"), outcome)
    assert (row.difference, row.budget, row.verdict) == (0, 2, "undecided")


def test_divergence_in_the_retest_loses_though_the_survivor_is_ahead():
    def outcome(algorithm, point, seed):
        if algorithm == "b":
            return trial(2)
        return trial(status="diverged") if seed > 1000 else trial(1)

    [row] = compared(plan(seeds=10), outcome)
    differences = [1 - 2] + [2 * 2 - 2] * 9  # A diverged run counts as twice the worst loss.
    assert (row.verdict, row.difference) == ("b", pytest.approx(1.7))
    assert row.p_value == pytest.approx(2 * stats.ttest_1samp(differences, 0).pvalue)
    [table] = study_page(results(plan(seeds=10), outcome)).summaries
    assert [row["Final test/loss"] for row in table.rows] == ["1, survivors only", "2 (2 to 2)"]


@pytest.mark.parametrize("status", ["crashed", "incomplete", "pending"])
@pytest.mark.parametrize("at_seed", [1, 1003])
def test_a_crashed_or_unfinished_run_withholds_the_verdicts_it_is_part_of(status, at_seed):
    def outcome(*key):
        return trial(status=status) if key[::2] == ("c", at_seed) else a_is_lower(*key)

    rows = compared(plan("abc"), outcome)
    assert [row.verdict for row in rows] == ["a", "undecided", "undecided"]
    assert [bool(row.withheld) for row in rows] == [False, True, True]


def test_a_candidate_is_tested_against_the_others_only():
    manifest = dataclasses.replace(plan("abc"), candidates=("b",))
    rows = compared(manifest, a_is_lower)
    assert [(row.algorithm_a, row.algorithm_b) for row in rows] == [("b", "a"), ("b", "c")]
    assert rows[0].p_value == pytest.approx(2 * rows[0].unadjusted_p_value)
    assert math.isnan(rows[0].detectable_difference)
    assert rows[1].detectable_difference > 0
    sentence = study_page(results(manifest, a_is_lower)).verdicts["w"]
    assert "b loses to a by 1 (0.979 to 1.02). It cannot be told apart from c: " in sentence


def test_only_three_repeats_speak_of_the_algorithm_itself():
    twice, thrice = (study_page(results(plan(repeats=n), a_is_lower)) for n in (2, 3))
    assert twice.verdicts["w"] == (
        "Judged by final test/loss, a beats b by 1 (0.988 to 1.01). This is about two "
        "configurations only, since tuning was done only twice."
    )
    assert "num_studies" in twice.notes[0]
    assert thrice.verdicts["w"] == "Judged by final test/loss, a beats b by 1 (1 to 1)."
    assert thrice.notes == []


@pytest.mark.parametrize(
    ("outcome", "warning"),
    [
        (lambda a, point, seed: trial(-point), "best point of a lies at the edge"),
        (lambda a, point, seed: trial(1, status="done" if point == 9 else "diverged"), "29 of the"),
        (lambda a, point, seed: trial(abs(point - 9), devices=a), "different hardware"),
    ],
)
def test_an_unfair_comparison_gets_a_warning(outcome, warning):
    assert warning in warnings_about(results(plan(trials=30), outcome))[0]


def test_a_target_that_every_trial_meets_at_once_gets_a_warning():
    [warning] = warnings_about(results(plan(value=5), lambda *_: trial(0.9, 0.1)))
    assert "target of 5 at its first report" in warning
    assert not warnings_about(results(plan(value=0.5), lambda *_: trial(0.9, 0.1)))


def test_scores_of_an_unfinished_study_come_with_a_warning():
    def outcome(algorithm, point, seed):
        return trial(9, 0) if algorithm == "a" else trial(status="pending")

    page = study_page(results(plan(value=1), outcome))
    assert list(page.tables["scores"].score) == pytest.approx([1, 0])
    assert [text.split(".")[0] for text in page.warnings] == ["2 of the trials have not finished"]


def test_unequal_budgets_and_shared_machines_get_a_warning_and_a_fair_study_none(tmp_path):
    write_study(tmp_path, manifest := plan(), a_is_lower)
    study = results(manifest, a_is_lower, tmp_path)
    for overlap, expected in ((0, 0), (0.5, 1)):
        for start, run in enumerate(study.runs):
            place = {"host": "h", "gpus": "", "began": start, "ended": start + 1 + overlap}
            (run.record.path / "placement.json").write_text(json.dumps(place))
        assert ["side by side" in text for text in warnings_about(study)] == [True] * expected
    searches = manifest.workloads[0].searches[0], plan(trials=1).workloads[0].searches[1]
    workloads = (dataclasses.replace(manifest.workloads[0], searches=searches),)
    [warning] = warnings_about(
        results(dataclasses.replace(manifest, workloads=workloads), a_is_lower)
    )
    assert warning == "w: the budgets differ in tuning trials: 2 for a and 1 for b."


def test_a_run_that_blew_up_does_not_set_the_scale_of_the_plot():
    def outcome(algorithm, point, seed):
        return (
            trial(1e11) if (algorithm, seed) == ("c", 1000) else a_is_lower(algorithm, point, seed)
        )

    manifest, figure = plan(("a", "b", "c")), Figure()
    workload = results(manifest, outcome).workloads[0]
    seeds_and_differences(figure, workload, compared(manifest, outcome))
    seeds, differences = figure.axes
    assert seeds.get_xlim()[1] < 3
    assert [len(line.get_xdata()) for line in seeds.lines if line.get_marker() == "x"] == [1]
    assert [label.get_text() for label in differences.get_yticklabels()] == ["a \N{MINUS SIGN} b"]


def test_runs_that_blew_up_do_not_set_the_scale_of_the_curves():
    runs = [pd.DataFrame({"global_step": [1, 2], "loss": [3, end]}) for end in (1, 2, 1e11)]
    draw_curves(axes := Figure().subplots(), {"a": runs}, "global_step", "loss")
    assert axes.get_ylim() == pytest.approx((1.5, 3), abs=0.1)
