"""Margins and equivalence, against SciPy's one-sided tests and simulation."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchharness.analysis.report.study_page import study_page
from benchharness.plan.manifest import read_manifest
from benchharness.results.study_results import load_results
from tests.analysis.support import RATE, compared, plan, results, retests, trial
from tests.studies.support import run_phases

SPREAD = np.random.default_rng(0).normal(1, 0.1, 10)
NOISE = np.random.default_rng(1).normal(size=10)


def test_the_default_margin_is_a_tenth_of_the_deviation_over_seeds_within_repeats():
    a, b = np.random.default_rng(2).normal(size=(2, 3, 4)) + np.arange(3)[:, None] * 100
    [row] = compared(plan(seeds=4, repeats=3), retests(a=a, b=b))
    variance = np.mean([a.var(axis=1, ddof=1), b.var(axis=1, ddof=1)])
    assert row.margin == pytest.approx(math.sqrt(variance) / 10)


def test_a_significant_difference_within_the_margin_is_equivalent_and_has_no_winner():
    outcome = retests(a=SPREAD, b=SPREAD + 5e-6 + 1e-7 * NOISE)
    page = study_page(results(plan(seeds=10), outcome))
    [row] = page.tables["comparisons"].itertuples()
    assert (row.p_value < 1e-9, row.verdict, row.equivalent) == (True, "undecided", True)
    assert page.verdicts["w"].startswith("Equivalent. ")
    assert "a is equivalent to b: it is ahead by 5" in page.verdicts["w"]
    assert compared(plan(seeds=10, margin=0), outcome)[0].verdict == "a"


@pytest.mark.parametrize("shift", [0, 0.03, -0.03])
def test_equivalence_begins_at_the_margin_where_scipys_two_tests_pass(shift):
    differences = shift + 0.05 * NOISE
    ends = stats.ttest_1samp(differences, 0).confidence_interval(0.9)
    outcome, limit = retests(a=SPREAD + differences, b=SPREAD), max(map(abs, ends))
    rows = [compared(plan(seeds=10, margin=limit * f), outcome)[0] for f in (0.999, 1.001)]
    assert [row.equivalent for row in rows] == [False, True]


def test_rounding_does_not_win_where_the_seed_changes_nothing():
    [row] = compared(plan(), retests(a=[1] * 6, b=[1 + 5e-6] * 6))
    assert (row.verdict, row.equivalent) == ("undecided", True)
    assert compared(plan(), retests(a=[1] * 6, b=[1.01] * 6))[0].verdict == "a"


def error_rates(errors, losses):
    def outcome(algorithm, point, seed):
        key = "ab".index(algorithm), seed % 1000
        values = [[0.5, 1.0], [errors[key] / 100, losses[key]]]
        return {"status": "done"}, pd.DataFrame(values, columns=["valid/error", "valid/loss"])

    return outcome


def test_ties_in_an_error_rate_are_equivalent_only_if_the_losses_agree_too():
    errors, manifest = np.tile([3, 4, 5, 4, 3], (2, 1)), plan(seeds=5, metric="valid/error")
    same, other = np.array([SPREAD, SPREAD + 1e-6]), np.array([SPREAD, SPREAD[::-1]])
    assert compared(manifest, error_rates(errors, same))[0].equivalent
    assert not compared(manifest, error_rates(errors, other))[0].equivalent
    wide = plan(seeds=5, metric="valid/error", margin=0.01)
    assert compared(wide, error_rates(errors, other))[0].equivalent


@pytest.mark.parametrize("share", [0.2, 0.3, 0.45, 0.6])
def test_a_coarse_difference_at_the_margin_is_seldom_called_equivalent(share):
    """Over all outcomes in which `a` makes one more error on that share of the seeds."""
    manifest = plan(trials=1, seeds=10, metric="valid/error", margin=share / 100)
    usual, losses, chance = np.arange(10), np.array([SPREAD, SPREAD[::-1]]), 0
    for count in range(11):
        [row] = compared(manifest, error_rates(np.array([usual + (usual < count), usual]), losses))
        chance += row.equivalent * stats.binom.pmf(count, 10, share)
    assert chance <= 0.05


def test_runs_that_missed_the_target_are_not_equivalent_for_that():
    manifest = plan(value=0.5, objective="steps", margin=15)
    [row] = compared(manifest, lambda *_: trial(9, 9, 9, 9))
    assert (row.difference, row.equivalent, math.isnan(row.more_seeds)) == (0, False, True)

    def outcome(algorithm, point, seed):
        return trial(9, 9, 9, ord(algorithm)) if seed == 1000 else trial(ord(algorithm), 0, 0, 0)

    assert not compared(manifest, outcome)[0].equivalent
    assert compared(manifest, lambda a, point, seed: outcome(a, point, 0))[0].equivalent
    assert compared(manifest, lambda a, point, seed: outcome("a", point, seed))[0].equivalent


@pytest.mark.slow
@pytest.mark.exhaustive
def test_real_copies_of_adam_are_equivalent(tmp_path):
    def adam(optimizer, rate):
        return {"hparam_overrides": {"optimizer": optimizer, RATE: rate}, "search_space": {}}

    workload = {"hparam_overrides": {"hid_sizes": [8]}, "num_train_steps": 15, "eval_frequency": 5}
    study = {
        "num_studies": 1,
        "num_seeds": 4,
        "num_trials": 1,
        "search": "halton",
        "workloads": {"w": workload | {"target": {"metric": "valid/ce_loss", "mode": "below"}}},
        "algorithms": {
            "ours": adam("adam", 0.01),
            "theirs": adam("optax.adam", 0.01),
            "nudged": adam("adam", 0.010001),
        },
    }
    (tmp_path / "file.json").write_text(json.dumps(study))
    run_phases(tmp_path / "file.json", out := tmp_path / "out")
    page = study_page(load_results(out, read_manifest(out)))
    assert list(page.tables["comparisons"].verdict) == ["undecided"] * 3
    assert page.tables["comparisons"].equivalent.all()
    assert page.verdicts["w"].startswith("Equivalent. ")
    assert list(page.tables["summary"].steps_spent) == [15] * 3
