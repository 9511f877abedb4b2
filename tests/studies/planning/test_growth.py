"""Searches go on, by equal amounts, while any of them gains."""

import numpy as np

from benchharness.plan.manifest import read_manifest
from benchharness.studies.planning.growth import grow
from tests.studies.search.support import rounds_of
from tests.studies.support import formula_study, run_phases

SPACE = {"x": {"min": 0, "max": 1}}


def gaining_until(last):
    """The loss of each trial is 1% below that of the one before, up to trial `last`."""
    seen = {}
    return lambda point: 0.99 ** min(seen.setdefault(point["x"], len(seen)), last)


def lengths(*losses, most=31, **options):
    searches = [
        [rounds_of(SPACE, make(), 12, adaptive=False, seed=seed, **options) for seed in range(5)]
        for make in losses
    ]
    assert not grow(searches, most)
    return {len(rounds.points) for repeats in searches for rounds in repeats}


def test_all_go_on_while_one_gains_and_stop_at_the_cap():
    assert lengths(lambda: gaining_until(0), lambda: gaining_until(5)) == {12}
    assert lengths(lambda: gaining_until(0), lambda: gaining_until(12)) == {20}
    assert lengths(lambda: gaining_until(0), lambda: gaining_until(99)) == {31}
    assert lengths(lambda: gaining_until(99), most=None) == {12}


def test_a_rising_accuracy_gains_as_its_error_does():
    def accuracy():
        error = gaining_until(12)
        return lambda point: 1 - 0.05 * error(point)

    assert lengths(accuracy, target={"mode": "above"}) == {20}


def test_luck_alone_seldom_takes_a_search_to_the_cap():
    rng = np.random.default_rng(0)
    found = [max(lengths(lambda: lambda point: rng.normal(1, 0.05))) for _ in range(20)]
    assert found.count(31) <= 2


def test_a_study_grows_all_its_budgets_alike_before_any_retest(tmp_path):
    budgets = {"budgets": [16], "baseline_budgets": [8]}
    study = formula_study(budgets, num_trials=6, max_trials=12, num_studies=1, num_seeds=1)
    too_low = {"min": 1e-6, "max": 1e-5, "scaling": "log", "widen": True}
    study["algorithms"]["slow"] = {"search_space": {"lr": too_low}}
    assert run_phases(study, tmp_path) == 3 * (12 + 1)
    manifest = read_manifest(tmp_path)
    assert {len(s.repeats[0]) for w in manifest.workloads for s in w.searches} == {12}
    assert not manifest.exploratory and run_phases(study, tmp_path) == 0
