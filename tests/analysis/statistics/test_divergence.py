"""Verdicts and rankings when runs diverge, by example and by seeded simulation."""

import dataclasses
import functools
import math

import numpy as np
import pandas as pd
import pytest

from benchharness.analysis.report.study_page import study_page
from benchharness.analysis.statistics.ranking import ranked
from benchharness.analysis.statistics.verdicts import compare
from tests.analysis.support import FIRST_RETEST_SEED, compared, plan, results, retests, trial


def noisy(repeats, seeds, deviation=0.01, **means):
    rng = np.random.default_rng(0)
    return {name: rng.normal(mean, deviation, (repeats, seeds)) for name, mean in means.items()}


def judged(losses, **target):
    repeats, seeds = losses["a"].shape
    study = results(plan(losses, repeats=repeats, seeds=seeds, **target), retests(**losses))
    [workload] = study.workloads
    return compare(workload), [entry.name for entry in ranked(workload)], study


@pytest.mark.parametrize(("repeats", "seeds"), [(5, 1), (3, 1), (5, 3), (1, 10)])
@pytest.mark.parametrize("mode", ["below", "above"])
def test_a_loser_far_behind_still_loses_if_it_diverges_once(repeats, seeds, mode):
    losses = noisy(repeats, seeds, a=2, b=2.5 if mode == "below" else 1.5)
    losses["b"][0, 0] = math.nan
    [row], order, _ = judged(losses, mode=mode)
    assert (row.verdict, order, row.p_value < 0.01) == ("a", ["a", "b"], True)
    assert abs(row.difference) == pytest.approx(0.5, abs=0.05)


def test_a_third_algorithm_that_blew_up_does_not_save_that_loser():
    losses = noisy(5, 1, a=2, b=2.5, c=1e6)
    losses["b"][0, 0] = math.nan
    assert judged(losses)[0][0].verdict == "a"


@pytest.mark.parametrize("deviation", [0, 1e-5, 1e-3, 1e-2])
@pytest.mark.parametrize(("repeats", "seeds"), [(3, 10), (10, 3), (1, 30)])
def test_a_slight_lead_does_not_win_with_7_of_30_runs_diverged(deviation, repeats, seeds):
    losses = noisy(repeats, seeds, deviation, a=0.999, b=1)
    losses["a"].flat[1:28:4] = math.nan
    assert np.isnan(losses["a"]).sum() == 7
    [row], order, study = judged(losses)
    assert row.verdict != "a"
    assert order == ["b", "a"]
    assert "7 of 30 retest runs of a" in study_page(study).verdicts["w"]


def test_a_large_lead_outweighs_a_rare_divergence():
    losses = noisy(5, 3, a=2, b=2.5)
    losses["a"][0, 0] = math.nan
    [row], order, _ = judged(losses)
    assert (row.verdict, order) == ("a", ["a", "b"])
    assert -0.48 < row.difference < -0.45  # That run is behind b's worst, so 14/15 of 0.5 at most.


@pytest.mark.parametrize(
    ("repeats", "seeds", "deviation"),
    [(5, 3, 0), (5, 3, 0.01), (3, 1, 0.01), (1, 4, 0), (1, 4, 0.01)],
)
def test_an_algorithm_whose_retests_all_diverge_loses_by_no_made_up_size(deviation, repeats, seeds):
    [row], order, study = judged(noisy(repeats, seeds, deviation, a=math.nan, b=2))
    assert (row.verdict, order, math.isnan(row.difference)) == ("b", ["b", "a"], True)
    assert "b beats a outright." in study_page(study).verdicts["w"]


@pytest.mark.parametrize("target", [{}, {"objective": "steps", "value": 2.5}])
def test_searches_that_found_nothing_lose_only_where_the_repeat_is_the_unit(target):
    def outcome(algorithm, point, seed):
        return trial(status="diverged") if algorithm == "a" else trial(3, 2 + seed % 7 / 100)

    page = study_page(results(plan(repeats=3, **target), outcome))
    assert list(page.tables["comparisons"].verdict) == ["b"]
    assert "every trial in 3 of 3 repeats of a" in page.verdicts["w"]
    [row] = compared(plan(repeats=2, **target), outcome)
    assert (row.verdict, row.withheld) == ("undecided", "a search for a diverged in every trial")


def test_two_that_always_diverge_get_no_verdict():
    [row] = compared(plan(repeats=3), lambda *_: trial(status="diverged"))
    assert row.withheld == "a and b always diverged"


def test_copies_that_diverge_are_never_called_equivalent_for_that():
    losses = noisy(3, 3, a=2, b=2)
    assert judged(losses, margin=1)[0][0].equivalent
    losses["a"][0, 0] = losses["b"][0, 0] = math.nan
    assert not judged(losses, margin=1)[0][0].equivalent


@dataclasses.dataclass(frozen=True)
class Regime:
    """Twins. A point is `risky` or safe, and a risky one's runs diverge at `rate`."""

    repeats: int
    seeds: int
    rate: float
    risky: float = 1.0

    def __str__(self):
        return f"{self.repeats}x{self.seeds}-{self.rate:.2f}-{self.risky}"


_COLUMNS = pd.Index(["valid/loss", "test/loss"], object)


def share_of_false_winners(regime, count, seed=0):
    """With 3 or more repeats, points differ in their loss and their risk. Else they are alike."""
    rng, manifest = np.random.default_rng(seed), plan(repeats=regime.repeats, seeds=regime.seeds)
    luck = 0.02 * (regime.repeats >= 3)

    def study():
        draw = functools.cache(lambda *key: (rng.normal(), rng.random()))

        def outcome(algorithm, point, seed):
            merit, risk = draw(algorithm, seed % FIRST_RETEST_SEED // 100, point)
            if risk < regime.risky and rng.random() < regime.rate:
                return {"status": "diverged"}, _DIVERGED
            loss = 2 + luck * merit + 0.01 * (draw(seed)[0] + rng.normal())
            return {"status": "done"}, pd.DataFrame(np.full((1, 2), loss), _STEP, _COLUMNS)

        return compared(manifest, outcome)[0]

    return np.mean([study().verdict != "undecided" for _ in range(count)])


_STEP, _DIVERGED = pd.RangeIndex(1), pd.DataFrame()
REGIMES = [
    Regime(3, 10, 1 / 60),
    Regime(5, 3, 0.3),
    Regime(3, 3, 0.7, risky=0.5),
    Regime(5, 1, 0.5),
    Regime(5, 10, 0.7, risky=0.5),
    Regime(3, 10, 0.3),
    Regime(3, 1, 0.3),
    Regime(1, 10, 0.2),
    Regime(2, 3, 0.2),
]


@pytest.mark.slow
@pytest.mark.sampled("3x3-0.70-0.5")
@pytest.mark.parametrize("regime", REGIMES, ids=str)
def test_twins_get_a_winner_at_most_one_time_in_twenty_whatever_diverges(regime):
    assert share_of_false_winners(regime, 400) <= 0.05


@pytest.mark.parametrize("objective", ["final", "steps", "time"])
@pytest.mark.sampled("time")
def test_a_winner_always_ranks_above_its_loser(objective):
    rng, winners = np.random.default_rng(1), 0
    for _ in range(25):
        means = dict(zip("abcd", 2 + rng.choice([1e-3, 0.1, 1]) * rng.random(4), strict=True))
        rates = dict(zip("abcd", rng.choice([0, 0, 0.1, 0.4], 4), strict=True))

        def outcome(algorithm, point, seed, means=means, rates=rates):
            if rng.random() < rates[algorithm]:
                return trial(status="diverged")
            curve = means[algorithm] + rng.normal(0, 1e-4) + np.array([0.6, 0.4, 0.2, 0])
            return trial(*curve, seconds=ord(algorithm) - 90)

        size = {"repeats": int(rng.choice([1, 3, 5])), "seeds": 4}
        manifest = plan("abcd", trials=1, objective=objective, value=2.45, **size)
        [workload] = results(manifest, outcome).workloads
        order = [entry.name for entry in ranked(workload)]
        for row in compare(workload):
            if row.verdict != "undecided":
                winners += 1
                assert order.index(row.verdict) < order.index(row.rival_of(row.verdict))
    assert winners >= 10
