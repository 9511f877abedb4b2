"""The seeds that an undecided pair needs, against simulated tests of that size."""

import math

import numpy as np
import pytest
from scipy import stats

from benchharness.analysis.report.study_page import study_page
from benchharness.analysis.statistics import sample_size
from tests.analysis.support import compared, plan, results, retests

UNIT = stats.zscore(np.random.default_rng(0).normal(size=6), ddof=1)


def samples(mean, size):
    return np.random.default_rng(1).normal(mean, 1, (8000, int(size)))


@pytest.mark.parametrize(("effect", "alpha"), [(0.5, 0.05), (1, 0.05 / 6)])
def test_so_many_seeds_find_a_winner_four_times_in_five(effect, alpha):
    size = sample_size.for_a_winner(UNIT + effect, 0.07, alpha)
    fewer, enough = (
        np.mean(stats.ttest_1samp(samples(effect, n), 0, axis=1).pvalue < alpha)
        for n in (size - 2, size)
    )
    assert fewer < 0.8 < enough + 0.01


def test_so_many_seeds_show_equivalence_four_times_in_five():
    drawn = samples(0.1, sample_size.for_equivalence(0.1, 1, 0.5))
    low, high = stats.ttest_1samp(drawn, 0, axis=1).confidence_interval(0.9)
    assert np.mean((low > -0.5) & (high < 0.5)) == pytest.approx(0.8, abs=0.02)


def test_an_undecided_pair_says_how_many_more_seeds_or_repeats():
    """Cohen's tables give 34 pairs for half a standard deviation."""
    a, b = 10 + UNIT + 0.5, np.full(6, 10)
    page = study_page(results(plan(), retests(a=a, b=b)))
    assert list(page.tables["comparisons"].more_seeds) == [28]
    assert page.verdicts["w"].startswith(
        "Undecided. Judged by final test/loss, b cannot be told apart from a: it is ahead by 0.5 "
        "(-0.549 to 1.55). This is"
    )
    assert page.notes[-1] == "It would take about 28 more seeds to decide a against b on w."
    [twice] = compared(plan(seeds=3, repeats=2), retests(a=a.reshape(2, 3), b=b.reshape(2, 3)))
    assert twice.more_seeds == 14
    page = study_page(results(plan(seeds=1, repeats=6), retests(a=a[:, None], b=b[:, None])))
    [row] = page.tables["comparisons"].itertuples()
    assert (row.more_repeats, math.isnan(row.more_seeds)) == (28, True)
    assert "28 more repeats" in page.notes[-1]


def test_a_hopeless_pair_says_so_only_in_its_table():
    page = study_page(results(plan(margin=0), retests(a=10 + UNIT + 1e-3, b=[10] * 6)))
    assert "1,000" not in " ".join([page.verdicts["w"], *page.notes])
    [table] = (block for block in page.sections[0].blocks if block.title == "Comparisons")
    assert table.rows[0]["To decide"] == "over 1,000 seeds"
