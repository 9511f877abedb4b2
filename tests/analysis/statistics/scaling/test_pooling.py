"""Intervals from an algorithm's pooled variance, against simulated repeats."""

import math

import numpy as np
import pytest
from scipy import stats

from benchharness.analysis.statistics.scaling.noise import Means, PooledNoise
from benchharness.analysis.statistics.scaling.speedup import Baseline, Losses

BUDGETS, TRUTH = (100, 200, 283), 2.4


def loss(data):
    return 1 + 5 / math.sqrt(data)


def simulated(rng, repeats, rival_noise, correlation, first=None):
    """The baseline's budgets share a part of each repeat's luck."""
    shared = math.sqrt(correlation) * rng.normal(size=repeats)
    luck = shared + math.sqrt(1 - correlation) * rng.normal(size=(len(BUDGETS), repeats))
    samples = [
        dict(enumerate(loss(b) * np.exp(0.005 * x))) for b, x in zip(BUDGETS, luck, strict=True)
    ]
    own = dict(enumerate(loss(TRUTH * 100) * np.exp(rival_noise * rng.normal(size=repeats))))
    pool = PooledNoise.of(samples, first)
    curve = Baseline([Losses(*pair, pool) for pair in zip(BUDGETS, samples, strict=True)], True)
    return curve.speedup_of(Losses(100, own, PooledNoise.of([own], first)))


@pytest.mark.parametrize(("rival_noise", "correlation"), [(0.005, 0), (0.01, 0.3), (0.001, 0.8)])
def test_intervals_of_four_repeats_cover_whichever_side_is_noisier(rival_noise, correlation):
    rng = np.random.default_rng(0)
    found = [simulated(rng, 4, rival_noise, correlation) for _ in range(200)]
    assert np.mean([each.ci_low <= TRUTH <= each.ci_high for each in found]) >= 0.92
    assert np.median([each.ci_high / each.ci_low for each in found]) < 1.3


def test_with_one_budget_each_it_is_welchs_interval():
    a, b = np.array([3.1, 3.4, 3.2, 3.0]), np.array([2.0, 2.9, 2.4, 2.2])
    samples = [dict(enumerate(values)) for values in (a, b)]
    means = Means.of(samples, [PooledNoise.of([sample]) for sample in samples])
    low, high = stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    assert means.margin(np.array([1.0, -1.0])) == pytest.approx((high - low) / 2)


def test_with_precision_only_the_first_repeats_give_the_variance():
    sample = dict(enumerate([2.0, 2.2, 1.8, 0.5, 3.5, 2.0]))
    margin = Means.of([sample], [PooledNoise.of([sample], 3)]).margin(np.ones(1))
    assert margin == pytest.approx(stats.t.isf(0.025, 2) * 0.2 / math.sqrt(6))


def without_noise(law, needed):
    def losses(data, value):
        sample = dict(enumerate(value * (1 + np.array([-1e-5, 0, 1e-5]))))
        return Losses(data, sample, PooledNoise.of([sample]))

    curve = Baseline([losses(budget, law(budget)) for budget in BUDGETS], True)
    return curve.speedup_of(losses(100, law(needed)))


def test_a_curve_that_no_fit_follows_is_interpolated():
    assert without_noise(lambda d: max(loss(d), loss(205)), 200).value == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize(
    "law",
    [loss, lambda d: 9 / d**0.8, lambda d: 3 / d**0.5 - 1],
    ids=["with a floor", "without", "an accuracy"],
)
def test_without_noise_the_interval_still_holds_the_truth_however_the_curve_bends(law):
    found = without_noise(law, 210)
    assert found.ci_low <= 2.1 + 1e-6 and found.ci_high >= 2.1 - 1e-6
    assert found.value == pytest.approx(2.1, rel=0.03)
