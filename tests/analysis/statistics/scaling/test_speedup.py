import math

import numpy as np
import pytest
from scipy import optimize, stats

from benchharness.analysis.statistics.scaling.critical_batch import fit_critical_batch
from benchharness.analysis.statistics.scaling.losses_file import read_losses
from benchharness.analysis.statistics.scaling.noise import Means
from benchharness.analysis.statistics.scaling.speedup import Baseline, Losses
from benchmarks.speedup_coverage import simulate


def law(data):
    return 2 + 30 * data**-0.4


def baseline(budgets, losses=None, spread=(0,)):
    losses = map(law, budgets) if losses is None else losses
    pairs = enumerate(zip(budgets, losses, strict=True))
    return Baseline([runs(d, loss, np.roll(spread, i)) for i, (d, loss) in pairs])


def runs(data, loss, spread=(0,)):
    return Losses(data, dict(enumerate(loss + np.array(spread))))


@pytest.mark.parametrize(("factor", "outside"), [(0.2, True), (0.7, False), (2, False), (9, True)])
def test_a_power_law_gives_the_exact_factor_and_marks_what_lies_outside(factor, outside):
    found = baseline([250, 500, 1000, 2000]).speedup_of(runs(500, law(500 * factor)))
    assert (found.value, found.extrapolated) == (pytest.approx(factor, rel=1e-4), outside)
    assert math.isnan(found.ci_low)


def test_the_fit_is_scipys_from_the_usual_start():
    data, losses = np.array([1.0, 2, 4, 8, 16]), np.array([3.4, 3.29, 3.2, 3.147, 3.1])
    start = losses[0] - losses[-1], 0.5, losses[-1]
    (a, b, c), _ = optimize.curve_fit(lambda d, a, b, c: a * d**-b + c, data, losses, start)
    found = baseline(data, losses, (-0.01, 0, 0.01)).speedup_of(runs(4, 3.17))
    assert found.value == pytest.approx(((3.17 - c) / a) ** (-1 / b) / 4, rel=1e-4)


def test_a_loss_that_the_baseline_never_reaches_is_infinite_and_marked():
    found = baseline([250, 500, 1000, 2000], spread=(-1e-3, 0, 1e-3))
    found = found.speedup_of(runs(500, 1.9, (0, 1e-3, -1e-3)))
    assert (found.value, found.ci_high, found.extrapolated) == (math.inf, math.inf, True)
    assert 4 < found.ci_low < math.inf


def test_two_budgets_are_interpolated_in_the_logarithm():
    assert baseline([100, 400], [3, 2]).speedup_of(runs(100, 2.5)).value == pytest.approx(2)


@pytest.mark.parametrize(("noise", "is_fitted"), [(1e-4, False), (0.05, True)])
def test_a_fit_that_misses_by_more_than_the_noise_gives_way_to_the_points(noise, is_fitted):
    losses = [3, 2.6, 2.45, 2.25, 2.2]
    curve = baseline([1, 2, 4, 8, 16], losses, spread=(-noise, 0, noise))
    found = curve.speedup_of(runs(2, 2.45, (0, 0, 0))).value
    assert (found != pytest.approx(2, rel=1e-3)) == is_fitted


@pytest.mark.parametrize("first", [3.1, 4, 7, 40])
def test_with_one_seed_a_copy_of_the_baseline_gets_1_however_bad_the_smallest_budget_is(first):
    budgets, losses = [50, 400, 800, 1600, 3200], [first, 2.91, 2.74, 2.63, 2.52]
    fitted = baseline(budgets, losses)
    for data, loss in zip(budgets, losses, strict=True):
        found = [fitted.speedup_of(runs(data / factor, loss)).value for factor in (1, 2)]
        assert found == pytest.approx([1, 2], rel=1e-6)


@pytest.mark.parametrize(("separator", "mark"), ["\t.", ";.", ";,", "\t,"])
def test_losses_with_three_decimals_are_no_thousands(tmp_path, separator, mark):
    rows = "algorithm scale budget loss\nsgd s 1000 2.125\nsgd s 4000 1.875\n"
    (tmp_path / "l.csv").write_text(rows.replace(" ", separator).replace(".", mark))
    table = read_losses(tmp_path / "l.csv")
    assert table[["budget", "loss"]].to_numpy().tolist() == [[1000, 2.125], [4000, 1.875]]


def test_a_baseline_that_overfits_is_credited_with_its_best():
    curve = baseline([1, 2, 4], [3, 2, 2.5])
    assert not curve.always_improves
    assert curve.speedup_of(runs(1, 2.25)).value < 2
    assert not baseline([1, 2], [2, 3]).curves


def test_a_loss_above_that_of_the_smallest_budget_is_marked_although_a_later_one_is_worse():
    assert baseline([1, 2, 4], [3, 3.2, 2.5]).speedup_of(runs(1, 3.1)).extrapolated


def test_the_margins_are_those_of_the_paired_and_welchs_t_test():
    a, b = np.random.default_rng(0).normal(size=(2, 6)) * [[1], [3]]
    for shift, test in ((0, stats.ttest_rel(a, b)), (1, stats.ttest_ind(a, b, equal_var=False))):
        means = Means.of([dict(enumerate(a)), dict(enumerate(b, shift))])
        expected = np.ptp(test.confidence_interval()) / 2
        assert means.margin(np.array([1, -1])) == pytest.approx(expected)


@pytest.mark.parametrize("budgets", [3, 4], ids=["interpolated", "fitted"])
def test_intervals_cover_the_truth_and_a_flat_trend_is_seldom_called_one(budgets):
    found = simulate(150, budgets, seeds=5, noise=0.01)
    assert 0.925 < found["covered"] < 0.985
    assert found["trend"] <= stats.binom.ppf(0.95, 150, 0.05) / 150


def test_a_fading_speed_up_is_found():
    assert simulate(20, 4, seeds=5, noise=0.005, fade=1.2)["trend"] > 0.9


def test_the_interval_of_the_critical_batch_size_covers_the_truth():
    rng, covered, ratios = np.random.default_rng(0), [], []
    for _ in range(300):
        steps = {b: 50 * (1 + 40 / b) * rng.normal(1, 0.15, 5) for b in (4, 16, 64, 256, 1024)}
        fit = fit_critical_batch({size: dict(enumerate(own)) for size, own in steps.items()})
        covered.append(fit.ci_low < 40 < fit.ci_high)
        ratios.append(fit.ci_high / fit.ci_low)
    assert np.mean(covered) > 0.94
    assert np.median(ratios) < 2


def test_a_critical_batch_size_beyond_those_tried_is_marked():
    fit = fit_critical_batch({size: {0: 10 * (1 + 500 / size)} for size in (4, 16, 64)})
    assert (fit.value, fit.min_steps) == pytest.approx((500, 10), rel=1e-3)
    assert fit.extrapolated
    assert math.isnan(fit_critical_batch({4: {0: 90}, 8: {0: 50}}).value)
