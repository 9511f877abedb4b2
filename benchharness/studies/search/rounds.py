"""Unfolds one repeat of a search, round by round, as far as its trials have finished."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

from benchharness.plan.dimension import is_rate
from benchharness.plan.manifest import Point
from benchharness.plan.spaces import Hparams
from benchharness.results.records import FINISHED
from benchharness.results.study_results import Run, select
from benchharness.studies.search import pruning
from benchharness.studies.search.lengths import round_size
from benchharness.studies.search.proposals import Proposer
from benchharness.studies.search.scores import Score, Tried

_MAX_TRIALS_A_BUDGET = 4
"""With `prune`, a trial that diverges at once costs almost nothing, so the count has a limit."""


@dataclasses.dataclass
class Rounds:
    """It remembers what it has checked and read, so a second call does only what is new.

    Attributes:
        budget: In trials; with `prune`, in the steps of so many full trials.
        make_point: Checks the hparams of the trial with this index.
        read_run: Reads what the trial with this index has measured so far.
        stored: The points of an earlier plan. They stand as far as the trials before them have
            finished, since another version of the search might choose differently.
        stored_choice: The index of the point that that plan selected.
    """

    proposer: Proposer
    budget: int
    prune: bool
    make_point: Callable[[int, Hparams], Point]
    read_run: Callable[[int, Point], Run]
    stored: Sequence[Point] = ()
    stored_choice: int | None = None

    def __post_init__(self) -> None:
        self.points: list[Point] = []
        self._finished: dict[int, Run] = {}
        self._round: list[Hparams] | None = None
        self._first = self._number = 0
        self._choices: dict[int, int] = {}
        """By the number of trials."""
        self.is_open = True

    def advance(self) -> None:
        """Adds all points that the finished trials determine, and updates `is_open`."""
        if not (self.prune or self.proposer.uses_results):
            if self.is_open:
                drawn = self.proposer.propose([], [], self.budget)
                for index in range(len(self.points), len(drawn)):
                    self.points.append(self.make_point(index, self._stored(index) or drawn[index]))
            self.is_open = False
            return
        while self.is_open:
            self._read_finished()
            is_waiting = len(self._finished) < len(self.points)
            if self._spent() + 1 > self.budget + 1e-9:
                self.is_open = self.prune and is_waiting  # A pruned trial would leave steps over.
                return
            if len(self.points) == self._first + round_size(self._first):
                if is_waiting:
                    self.stored = ()  # Any later ones rest on results that have been deleted.
                    return
                self._first, self._number, self._round = len(self.points), self._number + 1, None
            self.is_open = self._add_points()

    def extend_to(self, budget: int) -> None:
        if budget > self.budget:
            self.budget, self.is_open = budget, True
            self.advance()

    @property
    def can_gain(self) -> bool:
        """Whether more trials would be of new points."""
        space = self.proposer.space
        return bool(space.dimensions) and space.size(self.proposer.integer_keys) > len(self.points)

    @property
    def runs(self) -> list[Run]:
        """Those that have finished, in order."""
        return [run for _, run in sorted(self._finished.items())]

    def has_crashed(self) -> bool:
        left = ((i, point) for i, point in enumerate(self.points) if i not in self._finished)
        return any(self.read_run(index, point).status == "crashed" for index, point in left)

    def has_finished(self) -> bool:
        self._read_finished()
        return not self.is_open and len(self._finished) == len(self.points)

    def best(self) -> Point | None:
        """The selected point of a search that has finished. None if all diverged."""
        run = select(self.runs, self.choice())
        return run.point if run else None

    def best_after(self, budget: int) -> Point | None:
        """What it would have selected with a smaller budget, which keeps the earlier trials."""
        spent = itertools.accumulate(share_run(run) if self.prune else 1 for run in self.runs)
        runs = [run for run, own in zip(self.runs, spent, strict=True) if own <= budget + 1e-9]
        if len(runs) == len(self.points):
            return self.best()
        done = [index for index, run in enumerate(runs) if run.status == "done"]
        by_model = done and self.selects_by_model
        run = select(runs, self.proposer.select(*_history(runs), done) if by_model else None)
        return run.point if run else None

    @property
    def selects_by_model(self) -> bool:
        return self.proposer.by_values and bool(self.proposer.space.dimensions)

    def choice(self) -> int | None:
        """The index of the point that the model selects, once the search has finished."""
        if not (self.selects_by_model and self.has_finished()):
            return None
        done = [index for index, run in enumerate(self.runs) if run.status == "done"]
        if (count := len(self.points)) == len(self.stored) and self.stored_choice in done:
            return self.stored_choice
        if done and count not in self._choices:
            self._choices[count] = self.proposer.select(*_history(self.runs), done)
        return self._choices.get(count)

    def tried(self) -> Tried:
        """All that a search which starts from this one can learn from."""
        return self.proposer.earlier.followed_by(*_history(self.runs))

    def _stored(self, index: int) -> Hparams | None:
        return dict(self.stored[index].hparams) if index < len(self.stored) else None

    def _read_finished(self) -> None:
        for index, point in enumerate(self.points):
            if index not in self._finished:
                run = self.read_run(index, point)
                if run.status in FINISHED:
                    self._finished[index] = run

    def _spent(self) -> float:
        """In full trials. One that has not finished may yet take all its steps."""
        count = len(self.points)
        if not self.prune:
            return count
        saved = sum(1 - share_run(run) for run in self.runs)
        return max(count - saved, count / _MAX_TRIALS_A_BUDGET)

    def _add_points(self) -> bool:
        """Adds those of the round that the budget allows. False if a list of points has ended."""
        earlier = [self._finished[index] for index in range(self._first)]
        size = round_size(self._first)
        affordable = math.floor(self.budget + 1e-9 - self._spent())
        for index in range(len(self.points), self._first + size)[:affordable]:
            values = self._stored(index)
            if values is None:
                self._round = self._round or self.proposer.propose(*_history(earlier), size)
                if index - self._first >= len(self._round):
                    return False
                values = self._round[index - self._first]
            point = self.make_point(index, values)
            limits = pruning.limits(earlier, point.num_train_steps) if self.prune else ()
            self.points.append(
                dataclasses.replace(point, round=self._number, pruning_limits=limits)
            )
        return True


def _history(runs: Sequence[Run]) -> tuple[list[Hparams], list[Score]]:
    return [dict(run.point.hparams) for run in runs], list(map(score, runs))


def score(run: Run) -> Score:
    target, reports = run.workload.target, run.record.reports
    if run.status == "done":
        return Score(False, *run.rank)
    if run.status == "pruned":
        seen = reports[target.metric][reports["global_step"] <= run.pruned_at]
        last = float((target.sign * seen).min())
        return Score(False, last if target.objective == "final" else math.inf, last)
    rates = (value for key, value in run.point.hparams.items() if is_rate(key))
    return Score(True, -share_run(run), next(rates, 0))


def share_run(run: Run) -> float:
    """The share of its steps that a finished trial took."""
    steps = run.pruned_at if run.status == "pruned" else run.record.metadata["global_step"]
    return min((steps or 0) / max(run.point.num_train_steps, 1), 1.0)
