"""Edges and fragile verdicts, on landscapes whose optimum is known."""

import dataclasses
import math

import numpy as np
import pytest
from scipy.stats import qmc

from benchharness.analysis.report.study_page import study_page
from benchharness.analysis.statistics.edges import edges_of, is_rate
from benchharness.analysis.statistics.fairness import warnings_about
from benchharness.plan.dimension import Dimension
from tests.analysis.support import RATE, compared, plan, results, trial, with_points

RANGE = Dimension(min=1, max=2)


def edges(points, losses, space):
    manifest = with_points(plan("a", trials=len(points), seeds=0), points, space)
    study = results(manifest, lambda _, point, seed: trial(losses[point]))
    return {edge.key: edge.side for edge in edges_of(study.workloads[0].entries[0])}


def test_the_highest_rate_tried_is_an_edge_however_far_the_range_goes_on():
    points = [{RATE: rate, "x": x} for rate, x in zip([1.2, 1.6, 1.4], [1, 1.5, 2], strict=True)]
    space = {RATE: RANGE, "x": RANGE}
    assert edges(points, [3, 1, 2], space) == {RATE: 1}
    assert edges(points, [1, 3, 2], space) == {RATE: -1}
    assert edges(points, [2, math.nan, 1], space) == {}
    assert edges(points, [3, 1, 2], {}) == {RATE: 1}  # A list of points.
    [warning, _] = warnings_about(results(plan(trials=3), lambda _, point, seed: trial(-point)))
    assert f"of a lies at the edge of those tried ({RATE} = 0.75, at the top)" in warning


def test_one_repeat_is_enough_only_if_none_tried_a_higher_rate():
    def outcome(algorithm, point, seed):
        return trial(-point if seed < 100 else abs(point - 2))

    assert len(warnings_about(results(plan("a", trials=5, repeats=3), outcome))) == 1


@pytest.mark.parametrize(
    ("key", "values", "expected"),
    [
        ("opt_hparams.momentum", [0.0, 0.5, 0.9], {}),
        ("opt_hparams.momentum", [1.0, 0.5, 0.9], {}),
        ("opt_hparams.momentum", [0.3, 0.5, 0.9], {"opt_hparams.momentum": -1}),
        ("opt_hparams.weight_decay", [1.0, 0.1, 0.01], {"opt_hparams.weight_decay": 1}),
        ("opt_hparams.frequency", [1, 10, 100], {}),
        ("warmup", ["10%", "2%", "5%"], {"warmup": 1}),
        ("warmup", ["5%", "2%", "10%"], {}),
        ("warmup", ["0%", "2%", "10%"], {}),
        ("activation", ["relu", "tanh", "gelu"], {}),
    ],
)
def test_an_end_of_a_grid_is_an_edge_unless_the_hparam_ends_there(key, values, expected):
    space = {key: Dimension(feasible_points=tuple(values))}
    assert edges([{key: value} for value in values], [1, 2, 3], space) == expected


def test_percentages_are_ordered_as_numbers():
    points = [{"warmup": value} for value in ("9%", "12.5%", "3%")]
    space = {"warmup": Dimension(min=2, max=40, is_percent=True)}
    assert edges(points, [2, 1, 3], space) == {"warmup": 1}
    assert edges(points, [1, 2, 3], space) == {}


def searches(count, slope):
    """16 trials of 6 hparams. The loss has a valley in the rate, and a slope in the last one."""
    rng, keys = np.random.default_rng(0), [RATE, "u", "v", "w", "x", "lr_multipliers.0.1"]
    for _ in range(count):
        unit = qmc.Halton(6, rng=rng).random(16)
        losses = 4 * (unit[:, 0] - 0.5) ** 2 - slope * unit[:, 5] + rng.normal(0, 0.05, 16)
        points = [dict(zip(keys, row, strict=True)) for row in (1.5 + unit).tolist()]
        space = dict.fromkeys(keys, Dimension(min=1.5, max=2.5))
        best = losses.argmin()
        is_extreme = (unit.argmax(axis=0) == best) | (unit.argmin(axis=0) == best)
        yield edges(points, losses, space), is_extreme


def test_hparams_that_do_not_matter_seldom_count_as_an_edge():
    found, extreme = zip(*searches(100, slope=0), strict=True)
    assert np.mean([each[1:].any() for each in extreme]) > 0.35
    assert np.mean([bool(each.keys() - {RATE}) for each in found]) <= 0.05


def test_an_hparam_that_improves_up_to_its_edge_counts():
    found = [each for each, is_extreme in searches(60, slope=1) if is_extreme[5]]
    assert np.mean([each.get("lr_multipliers.0.1") == 1 for each in found]) > 0.9


def a_wins_by_one_over(*losses):
    def outcome(algorithm, point, seed):
        if seed >= 1000:
            return trial(ord(algorithm) + 0.01 * (seed * ord(algorithm) % 5))
        return trial(losses[point] if algorithm == "b" else 9 - point)

    return outcome


@pytest.mark.parametrize(
    ("losses", "why"),
    [
        ((3, 2, 2.5, 4), ""),
        ((3, 2.4, 2, 4), ""),
        ((3, 2.6, 2, 4), "b gained 0.6 in the second half of its search"),
        ((2, 3, 4, 5), f"b had its best {RATE} at the edge of those tried"),
        ((math.nan, math.nan, 2, 4), "b had no usable trial in the first half of its search"),
    ],
)
def test_a_verdict_is_fragile_if_the_loser_had_more_to_gain(losses, why):
    page = study_page(results(plan(trials=4), a_wins_by_one_over(*losses)))
    [row] = page.tables["comparisons"].itertuples()
    assert (row.verdict, row.fragile, row.why_fragile) == ("a", bool(why), why)
    assert (f"). Fragile: {why}. This is" if why else "). This is") in page.verdicts["w"]


@pytest.mark.parametrize(
    ("max_trials", "widen", "doubts"),
    [
        (8, True, []),
        (8, False, ["edge"]),
        (4, True, ["edge", "gained"]),
        (None, True, ["edge", "gained"]),
    ],
)
def test_a_search_that_settled_is_doubted_only_for_a_range_that_could_not_widen(
    max_trials, widen, doubts
):
    points = [{RATE: rate} for rate in (1.2, 1.4, 1.6, 1.8)]
    space = {RATE: dataclasses.replace(RANGE, widen=widen)}
    manifest = dataclasses.replace(
        with_points(plan(trials=4), points, space), max_trials=max_trials
    )
    page = study_page(results(manifest, a_wins_by_one_over(5, 4, 3, 2)))
    [why] = page.tables["comparisons"].why_fragile
    assert [word for word in ("edge", "gained") if word in why] == doubts
    assert bool(page.warnings) == bool(doubts)


def test_a_ratio_of_rates_is_not_the_rate():
    ratios = ("embedding_lr_ratio", "head_lr_ratio", "opt_hparams.adam_lr_ratio")
    assert [key for key in (*ratios, RATE) if is_rate(key)] == [RATE]


def test_gains_are_measured_in_the_objective_and_its_direction():
    def mirrored(*key):
        metadata, reports = a_wins_by_one_over(3, 2.6, 2, 4)(*key)
        return metadata, reports.assign(**{c: -reports[c] for c in ("valid/loss", "test/loss")})

    assert "gained 0.6" in compared(plan(trials=4, mode="above"), mirrored)[0].why_fragile

    def by_steps(algorithm, point, seed):
        if algorithm == "a":
            return trial(0, 0, 0, 0)
        return trial(9, 9, 0, 0) if point == 2 else trial(9, 9, 9, 9)

    [row] = compared(plan(trials=4, value=1, objective="steps"), by_steps)
    assert (row.verdict, row.difference, row.fragile) == ("a", -20, False)  # It gained 10.
