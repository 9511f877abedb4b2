"""Against SciPy, enumeration and seeded simulation."""

import functools
import itertools
import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchharness.analysis.statistics import inference
from tests.analysis.support import compared, plan


def test_the_t_test_and_its_interval_are_scipys():
    rng = np.random.default_rng(0)
    for size in (2, 3, 10, 40):
        a, b = rng.normal(size=(2, size))
        expected = stats.ttest_rel(a, b)
        assert inference.t_test(a - b) == pytest.approx(expected.pvalue)
        assert inference.mean_interval(a - b)[1:] == pytest.approx(expected.confidence_interval())


def test_differences_that_are_equal_but_for_rounding_are_no_certainty():
    assert inference.t_test(np.zeros(5)) == 1
    errors = (np.array([[8, 12, 31], [7, 11, 30]], np.float32) / 360).astype(float)
    one_more = errors[0] - errors[1]
    assert np.ptp(one_more) > 0
    assert inference.t_test(one_more) == 1 / 32
    assert math.isnan(inference.detectable_difference(one_more, 0.05))


def test_a_coarse_measure_gives_identical_algorithms_a_winner_at_most_one_time_in_twenty():
    """Over all outcomes of four algorithms in three repeats that each take 10 or 20 steps."""
    outcomes = list(itertools.product((10.0, 20.0), repeat=3))
    p = {(a, b): inference.t_test(np.subtract(a, b)) for a in outcomes for b in outcomes}
    smallest = [
        min(inference.holm([p[pair] for pair in itertools.combinations(study, 2)]))
        for study in itertools.product(outcomes, repeat=4)
    ]
    assert np.mean(np.array(smallest) < 0.05) <= 0.05
    assert np.mean(np.array(list(p.values())) < 0.05) == 1 / 32


def test_holm_steps_down_and_counts_untested_pairs():
    assert inference.holm([0.04, 0.01, 0.03, 0.005]) == pytest.approx([0.06, 0.03, 0.06, 0.02])
    assert inference.holm([math.nan, 0.6, 0.02]) == pytest.approx([math.nan, 1, 0.06], nan_ok=True)


@pytest.mark.parametrize(("size", "alpha"), [(3, 0.05), (10, 0.05), (10, 0.05 / 6), (2, 0.001)])
def test_the_detectable_difference_is_found_four_times_in_five(size, alpha):
    rng = np.random.default_rng(1)
    sample = rng.normal(size=size)
    effect = inference.detectable_difference(sample, alpha)
    studies = rng.normal(effect, sample.std(ddof=1), (20_000, size))
    assert (stats.ttest_1samp(studies, 0, axis=1).pvalue < alpha).mean() == pytest.approx(0.8, 0.02)


def test_the_expected_best_is_the_mean_over_all_subsets():
    values = [3.0, 1.0, math.inf, 4.0, 1.5, math.inf]
    expected = [
        np.mean([min(s) for s in itertools.combinations(values, size) if min(s) < math.inf])
        for size in range(1, 7)
    ]
    assert inference.expected_best(values) == pytest.approx(expected)
    assert inference.expected_best(np.arange(3000.0))[[0, -1]] == pytest.approx([1499.5, 0])


def simulate(count, manifest, *, advantage=0.0, tuning_luck=0.0):
    """Whole studies, selection included. A loss is its point's, plus its seed's, plus noise."""
    rng = np.random.default_rng(2)
    step, columns = pd.RangeIndex(1), pd.Index(["valid/loss", "test/loss"], object)

    def study():
        draw = functools.cache(lambda *key: rng.normal())

        def outcome(algorithm, point, seed):
            repeat = seed % 1000 // 100
            loss = tuning_luck * draw(algorithm, repeat, point) + 3 * draw(seed) + rng.normal()
            values = np.full((1, 2), loss - advantage * (algorithm == "a"))
            return {"status": "done"}, pd.DataFrame(values, step, columns)

        return compared(manifest, outcome)

    return [study() for _ in range(count)]


def share_with_a_winner(studies):
    return np.mean([any(row.verdict != "undecided" for row in rows) for rows in studies])


def margin(count):
    """Two standard errors of a share of 5%."""
    return 2 * math.sqrt(0.05 * 0.95 / count)


@pytest.mark.slow
def test_three_identical_algorithms_get_a_winner_in_at_most_one_study_in_twenty():
    studies = simulate(600, plan("abc", trials=1, seeds=5))
    assert share_with_a_winner(studies) < 0.05 + margin(600)
    covered = np.mean([row.ci_low < 0 < row.ci_high for rows in studies for row in rows])
    assert covered == pytest.approx(0.95, abs=margin(600))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_three_repeats_tell_tuning_luck_from_merit():
    once = simulate(100, plan(trials=3, seeds=10), tuning_luck=2)
    assert share_with_a_winner(once) > 0.3
    assert {row.scope for [row] in once} == {"configurations"}
    thrice = simulate(400, plan(trials=3, seeds=4, repeats=3), tuning_luck=2)
    assert share_with_a_winner(thrice) < 0.05 + margin(400)
    assert {row.scope for [row] in thrice} == {"algorithms"}


@pytest.mark.slow
def test_a_large_effect_is_found_and_its_intervals_cover_it():
    studies = simulate(300, plan(trials=1, seeds=10), advantage=3)
    assert np.mean([row.verdict == "a" for [row] in studies]) > 0.99
    covered = np.mean([row.ci_low < -3 < row.ci_high for [row] in studies])
    assert covered == pytest.approx(0.95, abs=margin(300))
