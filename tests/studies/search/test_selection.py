"""`selection: model`, on a bowl whose bottom is known."""

import math
import random

from tests.studies.search.support import best, rounds_of

RATES = {"lr": {"min": 1e-4, "max": 1, "scaling": "log"}}


def excess(point):
    return 0.1 * math.log10(point["lr"] / 0.01) ** 2


def test_the_model_selects_nearer_to_the_bottom_than_the_luckiest_trial_is():
    by_model, by_luck = 0, 0
    for seed in range(8):

        def loss(point, seed=seed):
            return 1 + excess(point) + random.Random(f"{seed}{point}").gauss(0, 0.03)

        rounds = rounds_of(RATES, loss, 16, seed=seed, by_values=True)
        rounds.advance()
        by_model += excess(rounds.best().hparams)
        by_luck += excess(best(rounds.runs))
    assert by_model < by_luck and by_model / 8 < 0.01
