"""Adaptive search, widening and pruning, on losses whose minimum is known."""

import collections
import dataclasses
import math

import numpy as np
import pytest

from benchharness.plan.dimension import Dimension
from benchharness.plan.spaces import Space
from benchharness.studies.search.rounds import share_run
from tests.studies.search.support import STEPS, best, searched, tried
from tests.studies.support import RATE

LOG = {"scaling": "log"}
SPACE = {RATE: {"min": 1e-4, "max": 1, **LOG}, "x": {"min": 0, "max": 1}, "y": {"min": 0, "max": 1}}


def decades_off(point, optimum=0.03):
    return abs(math.log10(point[RATE] / optimum))


def bowl(point):
    """Diverges at five times the best rate, as training does."""
    if point[RATE] > 0.15:
        return math.nan
    return decades_off(point) ** 2 + 3 * (point["x"] - 0.8) ** 2 + (point["y"] - 0.3) ** 2


def falling(point):
    return [bowl(point) + 10 / step for step in STEPS]


def test_adaptive_search_beats_twice_as_many_halton_points_and_avoids_divergence():
    ours = [searched(SPACE, bowl, 20, seed=seed) for seed in range(5)]
    halton = [searched(SPACE, bowl, 40, seed=seed, adaptive=False) for seed in range(5)]
    assert sum(bowl(best(runs)) for runs in ours) < sum(bowl(best(runs)) for runs in halton)
    late = [run.status for runs in ours for run in runs[8:]]
    assert late.count("diverged") / len(late) < 0.2  # Their share of the range is 0.21.


@pytest.mark.parametrize("prune", [False, True])
@pytest.mark.parametrize("adaptive", [False, True])
def test_a_larger_budget_keeps_the_earlier_trials(adaptive, prune):
    def points(budget):
        runs = searched(SPACE, falling, budget, adaptive=adaptive, prune=prune)
        return [run.point for run in runs]

    longest = points(13)
    for budget in (1, 6, 9):
        assert budget <= len(shorter := points(budget)) < len(longest)
        assert shorter == longest[: len(shorter)]


def test_only_the_order_of_the_results_counts_and_a_higher_metric_may_be_better():
    turned = searched(SPACE, lambda p: -math.exp(bowl(p)), 9, target={"mode": "above"})
    assert tried(turned) == tried(searched(SPACE, bowl, 9))


def test_stored_points_stand_where_another_version_would_choose_differently():
    stored = [run.point for run in searched(SPACE, bowl, 8)]
    by_another_version = {RATE: 0.02, "x": 0.5, "y": 0.5}
    stored[7] = dataclasses.replace(stored[7], hparams=by_another_version)
    assert tried(searched(SPACE, bowl, 12, stored=stored))[7] == by_another_version


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize(("low", "high"), [(3e-7, 3e-4), (3e-5, 3e-4), (3, 300)])
def test_a_range_100_times_off_is_escaped_within_20_trials(adaptive, low, high):
    space = SPACE | {RATE: {"min": low, "max": high, "widen": True, **LOG}}
    for seed in range(2):
        assert decades_off(best(searched(space, bowl, 20, adaptive=adaptive, seed=seed))) < 0.7


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_range_so_low_that_its_results_are_only_noise_is_escaped(adaptive):
    space, rng = {RATE: {"min": 3e-6, "max": 3e-4, "widen": True, **LOG}}, np.random.default_rng(0)

    def loss(point):
        if point[RATE] > 0.15:
            return math.nan
        return 0.3 + min(decades_off(point), 1.5) + rng.normal(0, 0.03)

    for seed in range(4):
        assert decades_off(best(searched(space, loss, 16, adaptive=adaptive, seed=seed))) < 0.5


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("diverges_at", [3, math.inf])
def test_a_range_so_high_that_nothing_is_learned_is_escaped(adaptive, diverges_at):
    """A deep network's units die there, and its error stays at that of guessing."""
    space, rng = {RATE: {"min": 0.03, "max": 10, "widen": True, **LOG}}, np.random.default_rng(0)

    def error(point):
        if point[RATE] > diverges_at:
            return math.nan
        learned = 0.25 + 0.2 * decades_off(point, 0.005) if point[RATE] < 0.02 else 0.9
        return min(learned, 0.9) + rng.normal(0, 0.003)

    for seed in range(4):
        assert best(searched(space, error, 16, adaptive=adaptive, seed=seed))[RATE] < 0.02


def test_an_accuracy_widens_the_rate_as_its_error_does():
    def error(point):
        return min(0.05 + 0.2 * decades_off(point), 0.9)

    space = {RATE: {"min": 1e-3, "max": 1, "widen": True, **LOG}}
    turned = searched(space, lambda point: 1 - error(point), 12, target={"mode": "above"})
    assert tried(turned) == tried(searched(space, error, 12))


def test_a_negative_range_stays_negative():
    runs = searched({"x": {"min": -2, "max": -1, "widen": True}}, lambda point: -point["x"], 16)
    assert -1 < max(point["x"] for point in tried(runs)) <= 0


def test_a_range_stays_as_it_is_unless_it_may_widen():
    space = SPACE | {RATE: {"min": 1e-6, "max": 1e-3, **LOG}}
    assert max(point[RATE] for point in tried(searched(space, bowl, 12))) <= 1e-3


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize(
    ("dimension", "sign", "lowest", "highest"),
    [
        ({"min": 0.2, "max": 0.4}, 1, 0, 0.4),
        ({"min": 0.2, "max": 0.4}, -1, 0.2, 0.7),
        ({"min": 0.6, "max": 0.69, "scaling": "one_minus_log"}, 1, 0, 0.69),
        ({"min": 0.2, "max": 0.4, "scaling": "one_minus_log"}, -1, 0.2, 0.7),
    ],
)
def test_widening_stops_at_zero_and_at_the_hparams_bounds(
    adaptive, dimension, sign, lowest, highest
):
    runs = searched(
        {"x": dimension | {"widen": True}},
        lambda point: sign * point["x"],
        20,
        adaptive=adaptive,
        allows=lambda point: point["x"] <= 0.7,
    )
    assert all(lowest <= point["x"] <= highest for point in tried(runs))
    assert not dimension["min"] <= best(runs)["x"] <= dimension["max"]


def test_percents_and_integers_widen_as_such():
    space = {"w": {"min": "2%", "max": "40%", "widen": True, **LOG}}
    space["n"] = {"min": 2, "max": 8, "widen": True}
    runs = searched(
        space, lambda p: -float(p["w"][:-1]) / 10 - p["n"], 16, integer_keys=frozenset("wn")
    )
    assert all(type(p["n"]) is int and float(p["w"][:-1]) <= 90 for p in tried(runs))
    assert best(runs)["n"] > 8 and float(best(runs)["w"][:-1]) > 40


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize(
    ("space", "size"),
    [
        ({"x": {"feasible_points": [5, 1, 2, 3, 4]}}, 5),
        ({"x": {"feasible_points": [1, 2, 3, 4]}, "y": {"feasible_points": list("abcd")}}, 16),
        ({"x": {"min": 1, "max": 3}, "y": {"feasible_points": [[1], [1, 2], None]}}, 9),
    ],
)
def test_no_point_of_a_discrete_space_repeats_while_one_is_untried(adaptive, space, size):
    for seed in range(1 if adaptive else 10):
        options = {"adaptive": adaptive, "seed": seed, "integer_keys": frozenset("x")}
        points = tried(searched(space, lambda point: point["x"], size + 2, **options))
        assert len(points) == size + 2
        assert set(collections.Counter(map(str, points[:size])).values()) == {1}


def test_pruning_spends_the_same_steps_on_more_trials_and_keeps_the_best():
    pruned = searched(SPACE, falling, 16, adaptive=False, prune=True)
    assert 15 < sum(map(share_run, pruned)) <= 16 + 1e-9
    assert sum(run.status == "pruned" for run in pruned) >= 4
    assert best(pruned) == best(searched(SPACE, falling, len(pruned), adaptive=False))


def test_a_trial_that_is_behind_until_its_rate_decays_is_not_pruned():
    """Higher rates are noisier for most of the run, and end lower."""

    def curve(point):
        noise = [point["x"] * (step < 50) for step in STEPS]
        return [10 / step + 1 - point["x"] / 2 + n for step, n in zip(STEPS, noise, strict=True)]

    for seed in range(5):
        options = {"adaptive": False, "seed": seed}
        runs = searched({"x": {"min": 0, "max": 1}}, curve, 12, prune=True, **options)
        assert best(runs)["x"] == max(point["x"] for point in tried(runs))


def test_with_the_objective_steps_a_trial_far_behind_the_fastest_is_pruned():
    target = {"value": 1.0, "objective": "steps"}
    listed = [{"hit": step} for step in (10, 20, 30, 40, 15, 55)]
    runs = searched(
        listed, lambda p: [2.0 - (s >= p["hit"]) for s in STEPS], 6, prune=True, target=target
    )
    assert [run.pruned_at for run in runs] == [None] * 5 + [15]


def test_a_search_in_which_all_diverges_at_once_still_ends():
    runs = searched(SPACE, lambda point: np.nan, 3, adaptive=False, prune=True)
    assert len(runs) <= 12 and {run.status for run in runs} == {"diverged"}


def test_a_point_whose_hparams_do_not_go_together_is_never_proposed():
    space = Space(dict.fromkeys("xy", Dimension(min=0, max=1)), starts={"x": 0.45, "y": 0.55})
    runs = searched(space, lambda p: p["y"] - p["x"], 12, allows=lambda p: p["x"] < p["y"])
    assert all(point["x"] < point["y"] for point in tried(runs))
