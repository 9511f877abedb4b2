"""Lets all the searches of a workload go on, by equal amounts, while any of them still gains."""

import math
from collections.abc import Sequence

import numpy as np

from benchharness.analysis.statistics import plateaus
from benchharness.results.study_results import Run
from benchharness.studies.search.lengths import end_of_round_after
from benchharness.studies.search.rounds import Rounds

_RECENT = 1 / 3
"""The share of a search whose gain is judged."""
_MATTERS = 0.003
"""A smaller share of the loss or error is not worth more trials."""


def grow(searches: Sequence[Sequence[Rounds]], max_trials: int | None) -> bool:
    """Extends the searches as far as their finished trials ask. Returns whether they may go on.

    Args:
        searches: The repeats of each algorithm at each scale and budget.
    """
    everyone = [rounds for repeats in searches for rounds in repeats]
    for rounds in everyone:
        rounds.advance()
    while everyone and (budget := everyone[0].budget) < (max_trials or 0):
        judged = [repeats for repeats in searches if repeats[0].can_gain]
        finished = [each for each in judged if all(rounds.has_finished() for rounds in each)]
        if not any(is_gaining([rounds.runs for rounds in each]) for each in finished):
            # A search that a crash holds up must not keep the others from their verdict.
            waiting = (each for each in judged if not any(each is other for other in finished))
            return any(not any(rounds.has_crashed() for rounds in each) for each in waiting)
        for rounds in everyone:
            rounds.extend_to(min(end_of_round_after(budget), max_trials or 0))
    return False


def is_gaining(repeats: Sequence[Sequence[Run]]) -> bool:
    """Whether the latest trials of a search improved on the earlier ones by enough to matter.

    The best of more trials is also better by luck, so the mean gain must exceed the standard error
    of the repeats' best results as well.
    """
    is_final = _is_by_final_value(repeats)
    values = [
        [run.rank.final_value if is_final else run.rank.objective for run in runs]
        for runs in repeats
    ]
    now = np.array([min(own) for own in values])
    counts = map(_num_earlier, repeats)
    before = np.array([min(own[:count]) for own, count in zip(values, counts, strict=True)])
    if not np.isfinite(before).all():
        return bool((now < before).any())
    mean = float(now.mean())
    limit = plateaus.worse_by(_MATTERS, mean)
    matters = limit - mean if math.isfinite(limit) else _MATTERS * abs(mean)
    error = now.std(ddof=1) / math.sqrt(len(now)) if len(now) > 1 else 0.0
    return bool((before - now).mean() > max(matters, error))


def _num_earlier(runs: Sequence[Run]) -> int:
    """The trials before the recent ones, which always include the whole last round."""
    before_last_round = sum(run.point.round < runs[-1].point.round for run in runs)
    return min(math.ceil((1 - _RECENT) * len(runs)), before_last_round or len(runs))


def _is_by_final_value(repeats: Sequence[Sequence[Run]]) -> bool:
    """While some repeat has not reached a target, only the final values show progress."""
    return any(math.isinf(min(run.rank.objective for run in runs)) for runs in repeats)
