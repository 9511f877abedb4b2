"""Takes a selected point to another scale for `tune_at`, or to another budget for a pilot."""

import dataclasses
from collections.abc import Callable

from benchharness.errors import InputError
from benchharness.hyperparameters.merging import flatten
from benchharness.plan.dimension import is_rate
from benchharness.plan.manifest import Point
from benchharness.plan.spaces import RATE, Hparams
from benchharness.studies.search.rounds import Rounds


@dataclasses.dataclass
class Transfer:
    """One repeat of a search. It stands in for `Rounds`, and has a single round.

    Attributes:
        source: The same repeat of the search that is tuned.
        make_point: Checks the hparams of the trial with this index.
        build: All the hparams of a point.
        factors: On its learning rate, one for each trial.
    """

    source: Rounds
    make_point: Callable[[int, Hparams], Point]
    build: Callable[[Hparams], Hparams]
    factors: tuple[float, ...]
    points: list[Point] = dataclasses.field(default_factory=list)
    is_open: bool = True

    def example(self) -> Hparams:
        """A point like those that it will try."""
        return self._with_rate(dict(self.source.points[0].hparams), 1)

    def advance(self, source_may_grow: bool) -> None:
        self.is_open = source_may_grow or not self.source.has_finished()
        best = None if self.is_open else self.source.best()
        tried = [self._with_rate(dict(best.hparams), f) for f in self.factors] if best else []
        if tried != [point.hparams for point in self.points]:
            self.points = [self.make_point(index, point) for index, point in enumerate(tried)]

    def _with_rate(self, point: Hparams, factor: float) -> Hparams:
        """A rate that was not searched is varied too, so that all algorithms are treated alike."""
        if self.factors == (1,):
            return point
        if rates := rates_of(point, self.build(point)):
            return point | {key: factor * rate for key, rate in rates.items()}
        raise InputError(
            f"tune_at checks the neighbours of the learning rate, but there is no {RATE}. Use a "
            "schedule that has one, or remove tune_at."
        )


def rates_of(point: Hparams, built: Hparams) -> dict[str, float]:
    """The learning rates that the point sets, or else those of its hparams."""
    flat = flatten(built)
    # An AlgoPerf submission has its own rate, and ignores the schedule's.
    own = {key: value for key, value in flat.items() if key.startswith("opt_hparams.")}
    for hparams in (point, own, flat):
        if rates := {k: v for k, v in hparams.items() if is_rate(k) and isinstance(v, int | float)}:
            return rates
    return {}
