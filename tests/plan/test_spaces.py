from pathlib import Path

import numpy as np

from benchharness.plan.spaces import read_space

SPACE = {
    "rate": {"min": "1e-4", "max": 1, "scaling": "log"},
    "momentum": {"min": 0.9, "max": 0.999, "scaling": "one_minus_log"},
    "inner": {"share": {"min": -1, "max": 1}},
    "kind": {"feasible_points": ["x", "y", None, "z"]},
    "count": {"min": 1, "max": 4},
}


def draw(count, seed=0, repeat=0, space=SPACE):
    return read_space(space, "space", Path()).points(count, seed, repeat, {"count"})


def test_each_dimension_is_covered_evenly_on_its_own_scale():
    points = draw(400)
    column = {key: [point[key] for point in points] for key in points[0]}
    shares = [
        -np.log10(column["rate"]) / 4,
        (-np.log10(1 - np.array(column["momentum"])) - 1) / 2,
        (np.array(column["inner.share"]) + 1) / 2,
    ]
    counts = [np.histogram(share, 4, (0, 1))[0] for share in shares]
    counts += [
        [column[key].count(value) for value in set(column[key])] for key in ("kind", "count")
    ]
    # Independent draws would stray by 9 on average.
    np.testing.assert_allclose(counts, 100, atol=3)
    assert {type(value) for value in column["count"]} == {int}


def test_more_trials_or_reordered_keys_keep_the_points():
    assert draw(40)[:5] == draw(5) == draw(5, space=dict(reversed(SPACE.items())))
    assert draw(5) not in (draw(5, seed=1), draw(5, repeat=1))
