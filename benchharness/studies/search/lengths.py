"""How many trials a round has, and a search that starts from its neighbour."""

from benchharness.plan.manifest import MIN_LOCAL_TRIALS

_LOCAL_SHARE = 0.45
"""Of `num_trials`, for a search that starts from its neighbour."""
_MAX_LOCAL_REACH = 4.1
"""From a budget that is further away, a search gets all the trials of one that starts afresh."""


def round_size(num_tried: int) -> int:
    """Independent of the budget, so that a larger budget keeps the earlier trials."""
    return max(4, num_tried // 4)


def end_of_round_after(count: int) -> int:
    end = 0
    while end <= count:
        end += round_size(end)
    return end


def local_trials(num_trials: int, ratio_of_budgets: float) -> int:
    """Those of a search that starts from its neighbour."""
    if not 1 / _MAX_LOCAL_REACH < ratio_of_budgets < _MAX_LOCAL_REACH:
        return num_trials
    return min(
        max(end_of_round_after(int(_LOCAL_SHARE * num_trials)), MIN_LOCAL_TRIALS), num_trials
    )
