"""What a study's page says and draws, on made-up studies."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
from matplotlib.figure import Figure

from benchharness.analysis.report.page import PageTable
from benchharness.analysis.report.study_page import study_page
from benchharness.plan.dimension import Dimension
from tests.analysis.support import RATE, plan, results, retests, trial, varied, with_points

EDIT = "the search for a on w changed"


def page_of(manifest, outcome=lambda *_: trial(2, 1), **changes):
    return study_page(results(dataclasses.replace(manifest, **changes), outcome))


def drawn(page, ending):
    [plot] = [plot for plot in page.plots if plot.name.endswith(ending)]
    plot.draw(figure := Figure())
    return figure


def table(page, title):
    blocks = (block for section in page.sections for block in section.blocks)
    return next(b.rows for b in blocks if isinstance(b, PageTable) and b.title == title)


def test_comparisons_have_the_columns_that_the_manual_shows():
    assert list(page_of(plan()).tables["comparisons"]) == [
        *("workload", "algorithm_a", "algorithm_b", "difference", "ci_low", "ci_high", "p_value"),
        *("verdict", "measure", "test", "scope", "unadjusted_p_value", "detectable_difference"),
        *("budget", "withheld", "margin", "equivalent", "fragile", "why_fragile", "more_seeds"),
        "more_repeats",
    ]


def test_runs_with_one_report_are_drawn_at_their_median_time_and_value():
    def outcome(algorithm, point, seed):
        return trial((1, 2, 6)[seed % 3], seconds=(30, 10, 11)[seed % 3])

    by_step, by_time = drawn(page_of(plan(["a"], seeds=3), outcome), "curves").axes
    assert [line.get_xydata().tolist() for line in by_step.lines] == [[[10, 2]]]
    assert [line.get_xydata().tolist() for line in by_time.lines] == [[[11, 2]]]


def test_the_caption_for_a_single_algorithm_mentions_no_pairs():
    [plot] = [plot for plot in page_of(plan(["a"])).plots if plot.name.endswith("seeds")]
    assert plot.title == "Every seed"
    assert "pair" not in plot.caption


def test_a_lead_is_positive_where_higher_is_better_too():
    page = page_of(plan(seeds=3, mode="above"), retests(a=[1, 2, 3], b=[11, 13, 15]))
    assert "b beats a by 11 (8.52 to 13.5)." in page.verdicts["w"]  # 4.303 / sqrt(3)


@pytest.mark.parametrize(("edits", "said"), [((EDIT,), EDIT), ((), "its retest seeds changed")])
def test_an_exploratory_study_says_why_and_what_to_do(edits, said):
    page = page_of(plan(), exploratory=True, edits=edits)
    [warning] = page.warnings
    assert warning.startswith(f"This study is exploratory: after a report, {said}.")
    assert "--confirm" in warning
    assert "fresh" not in page.introduction


def test_confirmations_are_counted_and_keep_the_edits_in_view():
    once = page_of(plan(), edits=(EDIT,), confirmations=1)
    assert (once.warnings, "fresh seeds" in once.introduction) == ([], True)
    assert "has had 1 confirmation." in once.notes[0]
    assert EDIT in once.notes[0]
    again = page_of(plan(), edits=(EDIT,), confirmations=2, exploratory=True)
    assert "has had 2 confirmations. It was edited again" in again.notes[0]


def test_the_best_result_is_drawn_in_the_order_tried_and_a_pruned_trial_costs_its_share():
    def outcome(algorithm, point, seed):
        return trial(*[[5, 99, 3, 4, 2][point]] * 4)

    manifest = plan("a", trials=5)
    ordered, shuffled = drawn(page_of(manifest, outcome), "tuning").axes
    assert ordered.lines[0].get_xydata().tolist() == [[1, 5], [2, 5], [3, 3], [4, 3], [5, 2]]
    assert shuffled.lines[0].get_ydata()[0] == pytest.approx(113 / 5)
    points = [{RATE: rate} for rate in (1, 2, 3, 4, 5)]
    pruning = with_points(manifest, points, pruning_limits=((10, 50),))
    [ordered] = drawn(page_of(pruning, outcome, prune=True), "tuning").axes
    assert list(ordered.lines[0].get_xdata()) == [1, 1.25, 2.25, 3.25, 4.25]
    assert len(drawn(page_of(manifest, outcome, search="adaptive"), "tuning").axes) == 1


def test_percentages_are_drawn_as_numbers_and_pruned_trials_not_as_diverged():
    def outcome(algorithm, point, seed):
        return trial(*[[1, 99, 2][point]] * 4)

    points = [{"warmup": value} for value in ("12.5%", "30%", "4%")]
    space = {"warmup": Dimension(min=2, max=40, is_percent=True)}
    manifest = with_points(plan(trials=3), points, space, pruning_limits=((10, 50),))
    [axes] = drawn(page_of(manifest, outcome), "hparams").axes
    marks = {line.get_marker(): list(line.get_xdata()) for line in axes.lines}
    assert (marks["s"], marks["|"], "x" in marks) == ([12.5, 30, 4], [30], False)
    assert axes.xaxis.get_major_formatter()(10, 0) == "10%"
    in_steps = with_points(manifest, [{"warmup": 7}], only="b")
    [axes] = drawn(page_of(in_steps, outcome), "hparams").axes
    assert list(axes.lines[0].get_xdata()) == [5, 12, 1.6]


@pytest.mark.parametrize(
    ("rates", "is_coarse"), [((0.01, 0.1, 1), True), ((0.08, 0.1, 0.12), False)]
)
def test_a_vary_shows_the_loss_against_the_rate_and_the_resolution(rates, is_coarse):
    manifest = with_points(plan("a", trials=3), [{RATE: rate} for rate in rates])
    page = page_of(varied(manifest, "width", [8, 64]), lambda _, point, s: trial(abs(point - 1)))
    [axes] = drawn(page, "rates").axes
    curves = [line.get_xydata().T.tolist() for line in axes.lines if line.get_linestyle() == "-"]
    assert curves == [[list(rates), [1, 0, 1]]] * 2
    [bars] = drawn(page, "vary").axes[1].collections
    assert [list(bar[:, 1]) for bar in bars.get_segments()] == [[rates[0], rates[2]]] * 2
    [row] = table(page, "The search's resolution")
    assert row["width = 64"] == f"0.1 ({rates[0]}, {rates[2]})"
    assert ["0.1 at every width" in text for text in page.warnings] == [True] * is_coarse


def twenty(means):
    names = [f"opt{index}" for index in range(20)]
    noise = np.random.default_rng(0).normal(0, 0.01, (20, 8))
    return plan(names, trials=3, seeds=8), retests(
        **dict(zip(names, means[:, None] + noise, strict=True))
    )


def test_twenty_algorithms_get_a_ranking_in_groups_and_a_page_of_modest_size():
    page = page_of(*twenty(1.0 + np.arange(20) % 4))
    rows = table(page, "Retest on w")
    assert [row["Groups"] for row in rows] == [letter for letter in "ABCD" for _ in range(5)]
    assert {row["Algorithm"] for row in rows[:5]} == {f"opt{i}" for i in range(0, 20, 4)}
    assert len(page.tables["comparisons"]) == 190
    assert [row["A"] for row in table(page, "Comparisons")] == [rows[0]["Algorithm"]] * 19
    assert "beats 15 algorithms" in page.verdicts["w"]
    assert max(len(sentence) for sentence in page.verdicts["w"].split(". ")) < 160
    assert len(page.verdicts["w"]) < 500
    assert len(page.warnings) == 1  # Every rate is at the edge.
    assert all(drawn(page, plot.name).get_figheight() < 6 for plot in page.plots)


def test_no_pair_within_a_group_has_a_winner_and_no_group_could_be_longer():
    page = page_of(*twenty(1 + 0.01 * np.arange(20)))
    rows, pairs = (
        table(page, "Retest on w"),
        page.tables["comparisons"].query("verdict != 'undecided'"),
    )
    decided = {frozenset(pair) for pair in zip(pairs.algorithm_a, pairs.algorithm_b, strict=True)}

    def is_alike(stretch):
        names = [row["Algorithm"] for row in stretch]
        return decided.isdisjoint(map(frozenset, itertools.combinations(names, 2)))

    assert any(" " in row["Groups"] for row in rows)
    for first, last in itertools.combinations(range(20), 2):
        shared = {*rows[first]["Groups"].split()} & {*rows[last]["Groups"].split()}
        assert bool(shared) == is_alike(rows[first : last + 1])


def test_an_unfinished_algorithm_ranks_last_and_a_candidate_is_always_drawn():
    manifest, outcome = twenty(1.0 + np.arange(20))

    def unfinished(algorithm, *key):
        return trial(status="pending") if algorithm == "opt0" else outcome(algorithm, *key)

    last = table(page_of(manifest, unfinished), "Retest on w")[-1]
    assert (last["Algorithm"], last["Groups"]) == ("opt0", "\N{EN DASH}")
    page = page_of(manifest, outcome, candidates=("opt19",))
    assert "Groups" not in table(page, "Retest on w")[0]
    assert "opt19 loses to 19 algorithms" in page.verdicts["w"]
    assert drawn(page, "curves").legends[0].get_texts()[-1].get_text() == "opt19"
    assert len(drawn(page, "seeds").axes) == 1


def in_rounds(manifest):
    """Each point was planned after the one before it."""

    def search(own):
        points = tuple(dataclasses.replace(p, round=i) for i, p in enumerate(own.repeats[0]))
        return dataclasses.replace(own, repeats=(points,))

    [workload] = manifest.workloads
    workload = dataclasses.replace(workload, searches=tuple(map(search, workload.searches)))
    return dataclasses.replace(manifest, workloads=(workload,))


def test_rounds_are_claimed_and_random_orders_drawn_only_where_true():
    assert "rounds" not in page_of(plan(), search="adaptive").introduction
    assert "rounds" in page_of(in_rounds(plan()), search="adaptive").introduction
    assert len(drawn(page_of(in_rounds(plan())), "tuning").axes) == 1  # Halton points, widened.


def test_an_edit_that_was_made_twice_is_named_once():
    [warning] = page_of(plan(), exploratory=True, edits=(EDIT, EDIT)).warnings
    assert f"after a report, {EDIT} (2 times). " in warning


def test_a_trial_that_straddles_the_middle_counts_to_the_second_half():
    page = page_of(plan("a", trials=5), lambda _, point, seed: trial([9, 8, 3, 4, 5][point]))
    [row] = table(page, "What tuning spent")
    assert (row["Best halfway"], row["Best"]) == ("8", "3")


def test_one_seed_and_a_divergence_give_a_ranking_without_groups():
    losses = dict(zip("abcdef", ([1], [2], [3], [4], [5], [math.nan]), strict=True))
    rows = table(page_of(plan("abcdef", seeds=1), retests(**losses)), "Retest on w")
    assert ([row["Algorithm"] for row in rows], "Groups" in rows[0]) == (list("abcdef"), False)


def test_the_verdict_is_about_the_leader_though_a_steadier_rival_has_more_wins():
    noise = np.array([1, -1] * 3)
    losses = {"a": 1 + 2 * noise, "b": 2 + noise / 100, "c": 3 - noise / 100, "d": 50 + noise}
    verdict = page_of(plan("abcd"), retests(**losses)).verdicts["w"]
    assert "test/loss, a beats d by 49" in verdict


def test_a_significant_difference_that_does_not_win_names_the_margin():
    page = page_of(plan(seeds=3, margin=1.05), retests(a=[1, 2, 3], b=[1.9, 3, 4.1]))
    assert "ahead by 1 (0.752 to 1.25), which is less than the margin of 1.05" in page.verdicts["w"]


def test_a_vary_is_too_coarse_only_if_no_value_tried_nearer_rates():
    coarse, fine = (
        varied(with_points(plan("a", trials=3), [{RATE: r} for r in rates]), "width", [(width,)])
        for rates, width in (((0.01, 0.1, 1), 8), ((0.08, 0.1, 0.12), 64))
    )
    both = coarse.workloads + fine.workloads
    page = page_of(coarse, lambda _, point, seed: trial(abs(point - 1)), workloads=both)
    assert page.warnings == []
    assert "width = [64]" in table(page, "The search's resolution")[0]
    assert drawn(page, "rates").legends[0].get_texts()[0].get_text() == "width = [8]"
