import pytest

from benchharness.analysis.statistics.fairness import warnings_about
from tests.analysis.support import RATE, plan, results, trial, with_points


@pytest.mark.parametrize(
    ("errors", "is_stuck"),
    [([0.9, 0.895, 0.9], True), ([0.9, 0.5, 0.9], False), ([0.3, 0.301, 0.3], False)],
)
def test_a_search_that_stayed_on_a_plateau_behind_its_rival_gets_a_warning(errors, is_stuck):
    def outcome(algorithm, point, seed):
        return trial(errors[seed % 3] if algorithm == "b" and 100 <= seed < 200 else 0.3)

    manifest = with_points(plan(trials=3, repeats=3), [{RATE: r} for r in (0.01, 0.1, 1)])
    found = [w for w in warnings_about(results(manifest, outcome)) if "equally badly" in w]
    assert [w.partition(" did")[0] for w in found] == (
        ["w: in 1 of 3 repeats, b"] if is_stuck else []
    )
