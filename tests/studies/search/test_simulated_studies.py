"""Error rates of whole adaptive studies, whose trials are a noisy formula.

The searches are real and slow, so a pool of them is run once. Each simulated study draws its
searches from the pool, and then makes up the retest of their selected points.
"""

import functools
import math

import numpy as np
import pytest

from tests.analysis.support import FIRST_RETEST_SEED, compared, plan, trial
from tests.studies.search.support import best, searched
from tests.studies.support import RATE

pytestmark = pytest.mark.exhaustive

SPACE = {RATE: {"min": 1e-4, "max": 1, "scaling": "log"}, "x": {"min": 0, "max": 1}}
NOISE, STUDIES, REPEATS, SEEDS = 0.02, 600, 3, 3


def true_loss(point):
    return 0.3 * math.log10(point[RATE] / 0.03) ** 2 + 0.3 * (point["x"] - 0.7) ** 2


@functools.cache
def selected_losses():
    rng = np.random.default_rng(0)

    def noisy(point):
        return math.nan if point[RATE] > 0.3 else true_loss(point) + rng.normal(0, NOISE)

    return np.array([true_loss(best(searched(SPACE, noisy, 12, seed=s))) for s in range(100)])


def studies(shift, **target):
    """The comparison of each study. `a` is worse than `b` by `shift`, and else the same."""
    rng = np.random.default_rng(1)
    manifest = plan(trials=1, seeds=SEEDS, repeats=REPEATS, **target)
    for _ in range(STUDIES):
        tuned = {name: rng.choice(selected_losses(), REPEATS) for name in "ab"}

        def outcome(name, point, seed, tuned=tuned):
            loss = tuned[name][seed % FIRST_RETEST_SEED // 100] + shift * (name == "a")
            return trial(loss + rng.normal(0, NOISE))

        yield compared(manifest, outcome)[0]


def share(outcomes, what):
    """Returns it, with the two standard errors by which a simulated 5% may be off."""
    print(f"{what}: {(found := np.mean(outcomes)):.1%} of {len(outcomes)} studies")
    return found, 2 * math.sqrt(0.05 * 0.95 / len(outcomes))


def test_identical_algorithms_get_a_winner_in_at_most_5_percent_and_intervals_cover():
    rows = list(studies(0.0))
    found, error = share([row.verdict != "undecided" for row in rows], "a winner")
    assert found <= 0.05 + error
    found, error = share([row.ci_low <= 0 <= row.ci_high for row in rows], "covered")
    assert found == pytest.approx(0.95, abs=error)


def test_a_difference_just_beyond_the_margin_is_called_equivalent_in_at_most_5_percent():
    rows = list(studies(0.0505, margin=0.05))
    found, error = share([row.equivalent for row in rows], "equivalent")
    assert 0 < found <= 0.05 + error
