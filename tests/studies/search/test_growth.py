"""Searches go on, by equal amounts, while any of them gains."""

import numpy as np
import pandas as pd
import pytest

import benchharness as bh
from benchharness.plan.manifest import read_manifest
from benchharness.studies.search.growth import grow
from tests.studies.search.support import rounds_of
from tests.studies.support import RATE, STUDY, run_phases, study_file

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


@pytest.mark.slow
def test_a_study_grows_all_its_budgets_alike_before_any_retest(tmp_path):
    too_low = {"search_space": {RATE: {"min": 3e-3, "max": 3e-2, "scaling": "log", "widen": True}}}
    path = study_file(
        tmp_path,
        algorithms={"a": too_low, "b": STUDY["algorithms"]["a"]},
        w={"num_train_steps": None, "budgets": [15], "baseline_budgets": [5]},
        **{"num_trials": 6, "max_trials": 12, "num_seeds": 1},
    )
    bh.run_study(path, out := tmp_path / "out")
    trials = pd.read_csv(out / "trials.csv")
    assert set(trials.query("phase == 'tune'").groupby(["workload", "algorithm"]).size()) == {12}
    assert len(list(out.glob("trials/*/*/*"))) == len(trials) == 3 * 13
    assert not read_manifest(out).exploratory and run_phases(path, out) == 0
