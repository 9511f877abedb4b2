import pytest

from benchharness.plan.dimension import Dimension
from benchharness.plan.spaces import Space


@pytest.mark.parametrize(("steps", "start"), [(10_000, 0.85), (240, 0.85), (60, 0.7), (2, 0.5)])
def test_only_moving_averages_start_lower_and_only_in_short_runs(steps, start):
    beta = Dimension(min=0.3, max=0.98, scaling="one_minus_log")
    ranges = {"beta": beta, "ratio": Dimension(min=0.1, max=1, scaling="log")}
    space = Space(ranges, starts={"beta": 0.85, "ratio": 0.85}).for_run(steps)
    assert space.starts == {"beta": start, "ratio": 0.85} and space.dimensions == ranges
