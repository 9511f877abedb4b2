"""`prune`: the limits that a round's trials must keep up with, from the rounds before it."""

import math
from collections.abc import Sequence

import numpy as np

from benchharness.results.study_results import Run

_FRACTIONS = (0.25, 1 / 3, 0.5, 2 / 3, 0.75)
"""Where in its run a trial is judged. Before that, it may still be warming up."""
_MIN_LEADERS = 2
_LATE = 1.5
"""With the objective `steps`, a trial that takes this many times the best one's steps is late."""


def limits(earlier: Sequence[Run], num_steps: int) -> tuple[tuple[int, float], ...]:
    """Steps, each with the value that a trial of `num_steps` must have matched by then.

    Rankings flip as the rate decays: the best trial is often behind halfway. So a trial is
    hopeless only if it is worse than all of the better half were at that stage, by a margin.
    """
    done = sorted((run for run in earlier if run.status == "done"), key=lambda run: run.rank)
    leaders = done[: max(len(done) // 2, _MIN_LEADERS)]
    if len(leaders) < _MIN_LEADERS:
        return ()
    target, found = leaders[0].workload.target, []
    for fraction in _FRACTIONS:
        values = [_best_by(run, fraction) for run in leaders]
        limit = max(values) + 0.5 * (max(values) - min(values))
        if target.objective != "final" and target.value is not None:
            limit = max(limit, target.sign * target.value)
        if math.isfinite(limit):
            found.append((math.ceil(fraction * num_steps), target.sign * limit))
    fastest = leaders[0].to_target("steps")
    if target.objective == "steps" and target.value is not None and math.isfinite(fastest):
        found.append((math.ceil(_LATE * fastest), target.value))
    return tuple(sorted(found))


def _best_by(run: Run, fraction: float) -> float:
    """The best signed value up to the first report at or after that share of the run."""
    reports, target = run.record.reports, run.workload.target
    row = reports["global_step"].searchsorted(math.ceil(fraction * run.point.num_train_steps))
    return float(np.fmin.reduce(target.sign * reports[target.metric].to_numpy()[: row + 1]))
