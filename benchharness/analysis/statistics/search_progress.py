"""How a search's best result improved as it spent its budget, in the order that it was tried."""

import math

import numpy as np

from benchharness.results.ledger import steps_trained
from benchharness.results.records import FINISHED
from benchharness.results.study_results import Entry, Repeat, Run


def best_so_far(entry: Entry, by_final_value: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Trials spent, and the mean over repeats of the best objective by then. Lower is better.

    The best is infinite while some repeat has had no usable trial.
    """
    curves = [_curve(repeat, by_final_value) for repeat in entry.repeats]
    curves = [(spent, best) for spent, best in curves if len(spent)]
    if not curves:
        return np.array([]), np.array([])
    spent = np.unique(np.concatenate([own for own, _ in curves]))
    bests = [np.append(np.inf, best)[own.searchsorted(spent, "right")] for own, best in curves]
    return spent, np.mean(bests, axis=0)


def halfway_and_final(entry: Entry, cap: float = math.inf) -> tuple[float, float]:
    """The best objective after half of each search and after all of it, as means over repeats.

    A trial that straddles the middle belongs to the second half, unless it is the first.
    """
    pairs = []
    for spent, best in (_curve(repeat, False) for repeat in entry.repeats):
        if len(spent):
            ended = max(int(spent.searchsorted(spent[-1] / 2 + 1e-9)), 1)
            pairs.append(np.minimum([best[ended - 1], best[-1]], cap))
    halfway, final = np.mean(pairs, axis=0) if pairs else (math.nan, math.nan)
    return float(halfway), float(final)


def _curve(repeat: Repeat, by_final_value: bool) -> tuple[np.ndarray, np.ndarray]:
    runs = [run for run in repeat.tuning if run.status in FINISHED]
    values = [run.rank.final_value if by_final_value else run.rank.objective for run in runs]
    return np.cumsum([_cost(run) for run in runs]), np.minimum.accumulate(values)


def _cost(run: Run) -> float:
    return steps_trained(run) / run.point.num_train_steps if run.status == "pruned" else 1.0
