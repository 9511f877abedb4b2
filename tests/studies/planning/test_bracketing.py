"""`baseline_budgets: auto`, `warm_start` and `precision`, on a formula with known speed-ups."""

import math

import pandas as pd
import pytest

import benchharness as bh
from benchharness.analysis.report.plots import charts
from benchharness.plan.manifest import read_manifest
from benchharness.studies.cost.estimate import cost_of
from benchharness.studies.sweep import StudyMonitor, SweepOptions, checked_course, sweep
from tests.studies.support import Counter, formula_study

RATES = {"lr": {"min": 1e-3, "max": 1, "scaling": "log"}}
SHORT = {"num_trials": 8, "num_studies": 3, "num_seeds": 2}


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    monkeypatch.setattr(charts, "render", lambda draw: {"pdf": b"", "svg": b""})


def study(speeds, w=(), space=({"lr": 0.03}, {"lr": 0.3}), **changes):
    algorithms = {
        name: {"hparam_overrides": {"speed": speed}, "search_space": space}
        for name, speed in ({"slow": 1.0} | speeds).items()
    }
    workload = {"budgets": [200], "baseline_budgets": "auto"} | dict(w)
    return formula_study(workload, **SHORT | {"algorithms": algorithms} | changes)


def run(document, directory, monitor=None, **options):
    return sweep(document, directory, SweepOptions(**options), monitor or StudyMonitor()).report


def speedup(report, name="fast"):
    [row] = report.tables["speedups"].query("algorithm == @name").itertuples()
    return row


def budgets(directory, is_pilot=False):
    workloads = read_manifest(directory).workloads
    return [w.cell.budget for w in workloads if w.is_automatic and w.is_pilot == is_pilot]


@pytest.mark.parametrize(
    ("speed", "pilots", "tuned"),
    [(2.4, [400, 800], [400, 566]), (1.2, [400], [141, 283]), (0.3, [50, 100], [50, 71])],
)
def test_the_baseline_is_tuned_only_around_the_crossing(tmp_path, speed, pilots, tuned):
    row = speedup(run(study({"fast": speed}), tmp_path))
    assert (budgets(tmp_path, is_pilot=True), budgets(tmp_path)) == (pilots, tuned)
    assert row.ci_low < speed < row.ci_high and row.speedup == pytest.approx(speed, rel=0.03)
    trials = pd.read_csv(tmp_path / "trials.csv")
    assert trials.query("phase == 'pilot'").global_step.sum() == 3 * sum(pilots)
    assert len(trials) == len(list(tmp_path.glob("trials/*/*/*")))


def test_a_copy_of_the_baseline_gets_a_closed_interval_around_one(tmp_path):
    row = speedup(run(study({"fast": 1.0}), tmp_path))
    assert 0.8 < row.ci_low <= 1 <= row.ci_high < 1.25


def test_rivals_beyond_reach_and_one_that_diverges_get_true_answers_at_a_bounded_cost(tmp_path):
    document = study({"ahead": 500.0, "behind": 0.002, "broken": 1.0})
    document["algorithms"]["broken"]["search_space"] = {"lr": {"min": 20, "max": 30}}
    report = run(document, tmp_path)
    assert budgets(tmp_path) == [12, 3200]
    assert "ahead over slow on w: more than 16.00, after" in report.text
    assert "behind over slow on w: less than 0.06, after" in report.text
    assert "None, because a search for broken diverged in every trial" in report.text


def test_no_budget_is_added_for_a_rival_that_always_diverges(tmp_path):
    document = study({"fast": 1.0})
    document["algorithms"]["fast"]["search_space"] = {"lr": {"min": 20, "max": 30}}
    assert "diverged in every trial" in speedup(run(document, tmp_path)).withheld
    assert not budgets(tmp_path) + budgets(tmp_path, is_pilot=True)


def test_a_rival_that_crashes_holds_up_no_other(tmp_path):
    document = study({"fast": 1.2, "faulty": 3.0})
    document["algorithms"]["faulty"]["hparam_overrides"]["crashes_if"] = str(tmp_path)
    report = run(document, tmp_path / "out")
    assert speedup(report).speedup == pytest.approx(1.2, rel=0.03)
    assert "crashed" in speedup(report, "faulty").withheld


def test_searches_start_from_the_budget_or_scale_before_with_fewer_trials(tmp_path):
    scales = {"small": {"size": 1}, "large": {"size": 2}}
    keys = {"budgets": [50, 100], "baseline_budgets": [200], "scales": scales, "warm_start": True}
    run(study({"fast": 1.5}, keys, RATES, num_trials=16, num_studies=1), tmp_path)
    workloads = {w.name: w for w in read_manifest(tmp_path).workloads}
    assert {name[3:-7]: (w.starts_from or "")[3:-7] for name, w in workloads.items()} == {
        **{"small, 50": "", "small, 100": "small, 50", "small, 200": "small, 100"},
        **{"large, 50": "small, 50", "large, 100": "large, 50", "large, 200": "large, 100"},
    }
    for workload in workloads.values():
        for [points] in (search.repeats for search in workload.searches):
            assert len(points) == (12 if workload.starts_from else 16)
            assert not workload.starts_from or 0.015 < points[0].hparams["lr"] < 0.06


def test_with_few_trials_the_baselines_other_budgets_get_no_head_start(tmp_path):
    row = speedup(run(study({"fast": 1.0}, (), RATES, num_trials=2), tmp_path))
    assert row.speedup == pytest.approx(1, rel=0.03)
    searches = [s for w in read_manifest(tmp_path).workloads if not w.is_pilot for s in w.searches]
    assert len({str([point.hparams for point in search.repeats[0]]) for search in searches}) == 1


class Killed(Counter):
    def __init__(self, after):
        self.after = after

    def trial_ended(self, label, status):
        super().trial_ended(label, status)
        if self.count == self.after:
            raise KeyboardInterrupt


def results(directory):
    trials = pd.read_csv(directory / "trials.csv").drop(columns=["trial_dir", "reused"])
    speedups = pd.read_csv(directory / "speedups.csv").drop(columns="speedup_by_time")
    return trials.to_csv(), speedups.to_csv(), read_manifest(directory)


@pytest.mark.parametrize("space", ["none", pytest.param(RATES, marks=pytest.mark.exhaustive)])
def test_stopped_again_and_again_or_in_shards_it_ends_as_an_unbroken_study(tmp_path, space):
    document = study({"fast": 1.8}, {"luck": 0.01}, space, precision=0.1)
    run(document, tmp_path / "whole")
    assert len(read_manifest(tmp_path / "whole").retest_seeds) > 3
    for after in (5, 44, 12, 2, 50, 11, 30) if space == RATES else (3, 9, 8, 2, 11, 10):
        with pytest.raises(KeyboardInterrupt):
            run(document, tmp_path / "stopped", Killed(after))
    run(document, tmp_path / "stopped")
    assert results(tmp_path / "stopped") == results(tmp_path / "whole")
    run(document, tmp_path / "stopped", counter := Counter())
    assert counter.count == 0 and not read_manifest(tmp_path / "stopped").exploratory

    def has_more(phase):
        options = (SweepOptions(phase=phase, shard=f"{i}/2") for i in range(2))
        return [sweep(document, tmp_path / "shards", o, StudyMonitor()).advice for o in options][-1]

    while True:
        while has_more("tune"):
            pass
        if not has_more("retest"):
            break
    run(document, tmp_path / "shards", counter)
    assert counter.count == 0 and results(tmp_path / "shards") == results(tmp_path / "whole")


def test_precision_added_later_keeps_the_first_repeats_and_narrows_the_interval(tmp_path):
    document = study({"fast": 1.8}, {"luck": 0.01})
    first, before = speedup(run(document, tmp_path)), set(tmp_path.glob("trials/*/*/*"))
    report = run(document, tmp_path, precision=0.08)
    row = speedup(report)
    assert first.ci_high / first.speedup > 1.1
    assert math.sqrt(row.ci_high / row.ci_low) < 1.085 and row.ci_low < 1.8 < row.ci_high
    assert {str(path) for path in before} < set(report.tables["trials"].trial_dir)
    assert "exploratory" not in report.text


def predicted(document, directory, **options):
    with checked_course(document, directory, SweepOptions(**options), StudyMonitor()) as course:
        return cost_of(course.plan(), course.library, course.executor)


@pytest.mark.parametrize("keys", [{}, {"baseline_budgets": [300, 500]}])
def test_the_cost_counts_every_round_pilot_and_retest_and_writes_nothing(tmp_path, keys):
    document = study({"fast": 1.7}, keys, RATES, num_trials=16, num_studies=1)
    cost = predicted(document, tmp_path / "out")
    assert not (tmp_path / "out").exists() and cost.seconds > 0
    trials = run(document, tmp_path / "out").tables["trials"]
    assert cost.num_steps == trials.global_step.sum()
    assert sum(item.count for item in cost.items) == len(trials)
    assert not predicted(document, tmp_path / "out").items


@pytest.mark.parametrize(
    ("keys", "changes", "message"),
    [
        ({"baseline_budgets": "automatic"}, {}, "must be `auto`, or a list"),
        ({"budgets": None}, {}, "baseline_budgets adds to .*budgets, which is missing"),
        ({"scales": {"a": {}}, "tune_at": "a"}, {}, "neither warm_start nor"),
        ({}, {"precision": 10}, "0.1 means 10%"),
        ({}, {"precision": 0.1, "num_studies": 2}, "num_studies of 3 or more"),
        ({"baseline_budgets": None}, {"precision": 0.1}, "needs `baseline_budgets`"),
        ({}, {"selection": "model", "search": "halton"}, "needs `search: adaptive`"),
        ({}, {"reuse": "nowhere"}, "nowhere, which is not a directory"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, keys, changes, message):
    with pytest.raises(bh.InputError, match=message):
        run(study({"fast": 2.0}, keys, **changes), tmp_path / "out")
    assert not (tmp_path / "out").exists()
