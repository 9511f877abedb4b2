"""`baseline_budgets: auto`: the budgets at which the baseline meets each of its rivals.

Pilots double the baseline's budget, with the hparams that it has selected, until it passes the
rival. It is then tuned at the two budgets of the grid around the crossing. A rival's budgets follow
from its own results and the baseline's alone, so they do not depend on which trials end first.
"""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from benchharness.plan.manifest import AS_IT_IS, GRID_FACTOR, MAX_SPEEDUP, Cell
from benchharness.results.records import FINISHED
from benchharness.results.study_results import Results, WorkloadResults

Curve = Mapping[int, float]
"""The baseline's loss by its budget. Lower is better, and infinity is a divergence."""


@dataclasses.dataclass
class Bracketing:
    """Collects in `wanted` the names of the cells that the finished trials ask for.

    Attributes:
        reserve: All that it may choose from.
        stages: The numbers of repeats whose results decide, one after the other.
    """

    results: Results
    reserve: Sequence[Cell]
    stages: Sequence[int]

    def __post_init__(self) -> None:
        self.wanted: set[str] = set()
        self.is_waiting = False
        """Whether trials that have not finished may ask for more."""
        self._by_name = {w.plan.name: w for w in (*self.results.workloads, *self.results.pilots)}
        self._baseline = self.results.manifest.baseline
        for workload in self.results.workloads:
            if (cell := workload.plan.cell) and not cell.is_baseline_only:
                for entry in workload.entries if self._beside(cell, self.reserve) else ():
                    if entry.name not in (self._baseline, AS_IT_IS) or len(workload.entries) == 1:
                        try:
                            self._follow(cell, entry.name)
                        except _Unfinished:
                            self.is_waiting = True

    def _follow(self, cell: Cell, rival: str) -> None:
        assert cell.budget
        reserve, planned = self._beside(cell, self.reserve), self._by_name.values()
        common = self._beside(cell, (w.plan.cell for w in planned if not w.plan.is_baseline_only))
        tuned = {each.budget or 0: each for each in common}
        reach = cell.budget / MAX_SPEEDUP - 1, cell.budget * MAX_SPEEDUP * GRID_FACTOR**0.99
        grid, pilots = (
            {
                b: c
                for c in reserve
                if c.is_pilot == is_pilot and reach[0] < (b := c.budget or 0) < reach[1]
            }
            for is_pilot in (False, True)
        )
        grid |= tuned
        for stage, count in enumerate(self.stages):
            loss, curve = self._loss(cell, rival, count), self._curve(tuned.values(), count)
            if math.isinf(loss) or math.inf in curve.values():
                return  # There will be no speed-up.
            more = []
            if not stage:
                piloted = dict(curve)
                while further := _beyond(piloted, loss, pilots, steps=1):
                    piloted |= self._curve([pilots[further]], count)
                more = _around(_crossing(piloted, loss), budgets := sorted(grid))
                if cell.budget in more:  # Near a tie, the rival may turn out on either side.
                    index = budgets.index(cell.budget)
                    more = budgets[max(index - 1, 0) : index + 2]
            for steps in (2**power for power in range(len(grid))):
                tuned |= {budget: grid[budget] for budget in more}
                curve = self._curve(tuned.values(), count)
                more = _still_missing(curve, loss, sorted(grid), max(steps // 2, 1))
                if not more or math.inf in curve.values():
                    break

    def _curve(self, cells: Iterable[Cell], count: int) -> Curve:
        cells = list(cells)
        self.wanted |= {cell.name for cell in cells if cell.is_automatic}
        return {cell.budget or 0: self._loss(cell, self._baseline, count) for cell in cells}

    def _loss(self, cell: Cell, algorithm: str | None, count: int) -> float:
        if cell.name not in self._by_name:
            raise _Unfinished
        return _mean_loss(self._by_name[cell.name], algorithm, count, algorithm == self._baseline)

    @staticmethod
    def _beside(cell: Cell, others: Iterable[Cell | None]) -> list[Cell]:
        return [o for o in others if o and (o.workload, o.scale) == (cell.workload, cell.scale)]


class _Unfinished(Exception):
    """A decision needs trials that have not finished."""


def _mean_loss(workload: WorkloadResults, name: str | None, count: int, is_baseline: bool) -> float:
    """Infinite where the report would give no speed-up."""
    entry = next(entry for entry in workload.entries if entry.name == name)
    repeats = entry.repeats[:count]
    runs = [run for r in repeats for run in (r.tuning if workload.plan.is_pilot else r.retests)]
    ran = (run for repeat in repeats for run in (*repeat.tuning, *repeat.retests))
    if min(entry.search.open_repeats, default=count) < count or any(
        run.status not in FINISHED for run in ran
    ):
        raise _Unfinished
    done = [run for run in runs if run.status == "done"]
    if not done or any(r.num_lost for r in repeats) or (len(done) < len(runs) and not is_baseline):
        return math.inf
    finals = [workload.plan.target.sign * run.final(workload.metric) for run in done]
    # Untuned, one of a pilot's trials may be unstable.
    return statistics.median(finals) if workload.plan.is_pilot else statistics.fmean(finals)


def _beyond(curve: Curve, loss: float, grid: Iterable[int], steps: int) -> int | None:
    """The budget so many `steps` outside the curve, if `loss` lies outside it and there is one."""
    if loss < min(curve.values()):
        outside = sorted(budget for budget in grid if budget > max(curve))
    elif loss > curve[min(curve)]:
        outside = sorted((budget for budget in grid if budget < min(curve)), reverse=True)
    else:
        return None
    return outside[:steps][-1] if outside else None


def _crossing(curve: Curve, loss: float) -> float:
    """Where the curve first gets to `loss`; or 0 or infinity, if it never does."""
    budgets = sorted(curve)
    index = next((i for i, budget in enumerate(budgets) if curve[budget] <= loss), None)
    if index is None:
        return math.inf
    if not index:
        return budgets[0] if curve[budgets[0]] == loss else 0
    ends = budgets[index], budgets[index - 1]
    values = np.array([loss, *(curve[budget] for budget in ends)])
    values = np.log(values) if values.min() > 0 else values  # Nearly straight, in both logarithms.
    return float(np.exp(np.interp(values[0], values[1:], np.log(ends))))


def _around(crossing: float, grid: Sequence[int]) -> list[int]:
    below, above = [b for b in grid if b <= crossing], [b for b in grid if b > crossing]
    return below[-1:] + above[:1]


def _still_missing(curve: Curve, loss: float, grid: Sequence[int], steps: int) -> list[int]:
    """Tuning moves the curve, so that it may cross elsewhere than its pilots did."""
    if further := _beyond(curve, loss, grid, steps):
        return [further]
    around = _around(_crossing(curve, loss), grid)
    if len(curve) == 1:  # A speed-up needs a slope.
        return [budget for budget in grid if budget > min(curve)][:1]
    return [] if any(budget in curve for budget in around) else around
