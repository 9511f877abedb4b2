"""The points of a search's next round: a pure function of the seed and the results so far."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats
from scipy.stats import qmc

from benchharness.analysis.statistics import plateaus
from benchharness.plan.dimension import Dimension
from benchharness.plan.manifest import digest
from benchharness.plan.spaces import MAX_SKIPS, Hparams, Space, as_hparam, value_at
from benchharness.studies.search import widening
from benchharness.studies.search.surrogate import Prior, Surrogate

_MAX_REFUSED = 200


class Score(NamedTuple):
    """How a finished trial did. Lower is better.

    Of trials that diverged, a later step and then a lower rate are better, so the two numbers are
    then minus its share of the steps, and its rate.
    """

    has_diverged: bool
    objective: float
    final_value: float

    @property
    def has_met_target(self) -> bool:
        """Its objective is then a number of steps or seconds."""
        return not self.has_diverged and self.objective not in (self.final_value, math.inf)


def round_size(num_tried: int) -> int:
    """Independent of the budget, so that a larger budget keeps the earlier trials."""
    return max(4, num_tried // 4)


@dataclasses.dataclass(frozen=True)
class Proposer:
    """One repeat of one search.

    Attributes:
        allows: Whether a point's hparams are valid.
    """

    space: Space
    is_adaptive: bool
    seed: int
    repeat: int
    integer_keys: frozenset[str] = frozenset()
    allows: Callable[[Hparams], bool] = lambda point: True

    @property
    def uses_results(self) -> bool:
        dimensions = self.space.dimensions.values()
        return any(self.is_adaptive or dimension.widen for dimension in dimensions)

    def propose(
        self, points: Sequence[Hparams], scores: Sequence[Score], count: int
    ) -> list[Hparams]:
        """The next `count` points, or fewer if the space is a list that ends."""
        if not (self.uses_results and points):
            is_centred = self.is_adaptive and self.space.starts
            return self._near_start(count) if is_centred else self._halton(len(points), count)
        ranks = _ranks(scores)
        best = points[int(ranks.argmin())]
        ranges, ends = self._widened(points, best, self._rate_to_probe(points, best, scores))
        # The model cannot know what lies beyond all that was tried, so one trial goes and looks.
        unknown = {
            key: end for key, end in ends.items() if key == self._rate or not self._has_start(key)
        }
        chosen = [best | unknown] if unknown else []
        if lower := self._rate_below_plateau(points, scores):
            chosen.append(best | {self._rate: lower})
        if self.is_adaptive:
            return self._by_model(points, ranks, ranges, chosen, count)
        moved = {key: self._moved(key, ranges[key], best[key]) for key in ranges}
        others = dataclasses.replace(self, space=Space(moved))._halton(len(points), count)
        return (chosen + others)[:count]

    @property
    def _keys(self) -> list[str]:
        return sorted(self.space.dimensions)

    @property
    def _rate(self) -> str:
        return self.space.rate or ""

    @property
    def _may_probe_rates(self) -> bool:
        rate = self.space.dimensions.get(self._rate)
        return bool(rate and rate.widen and rate.scaling == "log")

    def _has_start(self, key: str) -> bool:
        return key in self.space.starts

    def _halton(self, first: int, count: int) -> list[Hparams]:
        sequence = self.space.sequence(self.seed, self.repeat, self.integer_keys)
        return list(itertools.islice(sequence, first, first + count))

    def _rng(self, num_tried: int) -> np.random.Generator:
        return np.random.default_rng(int(digest([self.seed, self.repeat, num_tried]), 16))

    def _near_start(self, count: int) -> list[Hparams]:
        """Spreads the rate, which matters most, and keeps the others close to their starts."""
        prior = self._prior()
        quantiles = qmc.LatinHypercube(len(self._keys), rng=self._rng(0)).random(count)
        widths = [
            0.7 if k == self._rate else 0.3 if self._has_start(k) else 1.0 for k in self._keys
        ]
        positions = np.clip(prior.start + (quantiles - 0.5) * widths, 0, 1)
        ranges, is_rate = dict(self.space.dimensions), np.equal(self._keys, self._rate)
        near = [self._point(x, ranges) for x in positions]
        at_start = (self._point(np.where(is_rate, x, prior.start), ranges) for x in positions)
        return [p if self.allows(p) else other for p, other in zip(near, at_start, strict=True)]

    def _rate_to_probe(
        self, points: Sequence[Hparams], best: Hparams, scores: Sequence[Score]
    ) -> float | None:
        if not self._may_probe_rates:
            return None
        rates = [point[self._rate] for point in points]
        failed = itertools.compress(rates, _far_behind(scores))
        # Rates far too low all give much the same loss, so one round's ranks may be just noise.
        is_highest_poor = _ranks(scores)[np.argmax(rates)] > 2 / 3 * len(points)
        has_ceiling = any(rate > best[self._rate] for rate in failed) or (
            is_highest_poor and len(points) > round_size(0)
        )
        return widening.rate_to_probe(rates, best[self._rate], has_ceiling)

    def _rate_below_plateau(
        self, points: Sequence[Hparams], scores: Sequence[Score]
    ) -> float | None:
        """Rates far too high can give one loss too, by killing every unit without diverging."""
        if any(score.has_met_target for score in scores) or not self._may_probe_rates:
            return None
        rates = [point[self._rate] for point in points]
        values = [math.inf if score.has_diverged else score.final_value for score in scores]
        has_looked_higher = any(_far_behind(scores)) or len(points) > round_size(0)
        if has_looked_higher and plateaus.is_plateau(rates, values):
            return float(f"{max(min(rates) / 10, 1e-30):.3g}")
        return None

    def _widened(
        self, points: Sequence[Hparams], best: Hparams, rate: float | None
    ) -> tuple[dict[str, Dimension], Hparams]:
        """Each range for this round, and the values to probe: `rate`, and the ends just moved."""
        ranges, ends = {}, {}
        for key, dimension in self.space.dimensions.items():
            values = [point[key] for point in points]

            def allows(value: Any, key: str = key) -> bool:
                return self.allows(best | {key: self._typed(key, value)})

            is_probed = key == self._rate and rate is not None and allows(rate)
            end = rate if is_probed else widening.further_end(dimension, values, best[key], allows)
            if end is not None:
                ends[key] = self._typed(key, as_hparam(dimension, end))
                values.append(ends[key])
            ranges[key] = dimension.covering(values)
        return ranges, {key: end for key, end in ends.items() if end != best[key]}

    def _typed(self, key: str, value: Any) -> Any:
        return round(value) if key in self.integer_keys and isinstance(value, float) else value

    def _moved(self, key: str, whole: Dimension, best: Any) -> Dimension:
        """For Halton points: a range of at most the first width, around the best point."""
        first = self.space.dimensions[key]
        if whole == first:
            return first
        around = first.position(best) - 0.5, first.position(best) + 0.5
        ends = (min(max(first.at(x), whole.at(0)), whole.at(1)) for x in around)
        return dataclasses.replace(first, min=max(next(ends), whole.min or 0), max=next(ends))

    def _by_model(
        self,
        points: Sequence[Hparams],
        ranks: np.ndarray,
        ranges: dict[str, Dimension],
        chosen: list[Hparams],
        count: int,
    ) -> list[Hparams]:
        model = Surrogate(self._prior(), np.array([self._positions(p) for p in points]), ranks)
        low, high = np.array([self._bounds(key, ranges[key]) for key in self._keys]).T
        rng, size = self._rng(len(points)), Space(ranges).size(self.integer_keys)
        for point in chosen:
            model.expect(self._positions(point))
        while len(chosen) < count:
            seen = {digest(point) for point in (*points, *chosen)}
            anywhere = Space(ranges).sequence(self.seed, self.repeat, self.integer_keys)
            candidates = itertools.chain(
                (self._point(x, ranges) for x in model.candidates(rng, low, high)),
                itertools.islice(anywhere, MAX_SKIPS),
            )
            untried = (p for p in candidates if len(seen) >= size or digest(p) not in seen)
            # Hparams that are each in range may not go together.
            valid = filter(self.allows, itertools.islice(untried, _MAX_REFUSED))
            chosen.append(next(valid, points[0]))
            model.expect(self._positions(chosen[-1]))
        return chosen

    def _prior(self) -> Prior:
        rows = []
        for key in self._keys:
            dimension, has_start = self.space.dimensions[key], self._has_start(key)
            choices = dimension.feasible_points
            is_ordered = all(type(choice) in (int, float) for choice in choices)
            curvature = 0.0 if choices else 1.5 if has_start and key != self._rate else 1.0
            length = 0.55 if key == self._rate else 1.3 if has_start else 1.0
            position = dimension.position(self.space.starts[key]) if has_start else 0.5
            rows.append((position, curvature, length, len(choices), is_ordered))
        return Prior(*map(np.array, zip(*rows, strict=True)))

    def _bounds(self, key: str, whole: Dimension) -> tuple[float, float]:
        first = self.space.dimensions[key]
        if first.feasible_points:
            return 0.0, 1.0
        return first.position(whole.min), first.position(whole.max)

    def _positions(self, point: Hparams) -> np.ndarray:
        def position(dimension: Dimension, value: Any) -> float:
            if not (choices := _in_order(dimension)):
                return dimension.position(value)
            return ([*map(digest, choices)].index(digest(value)) + 0.5) / len(choices)

        return np.array([position(self.space.dimensions[key], point[key]) for key in self._keys])

    def _point(self, positions: np.ndarray, ranges: dict[str, Dimension]) -> Hparams:
        point = {}
        for key, position in zip(self._keys, positions.tolist(), strict=True):
            low, high = self._bounds(key, ranges[key])
            dimension = dataclasses.replace(ranges[key], feasible_points=_in_order(ranges[key]))
            quantile = (position - low) / (high - low)
            point[key] = value_at(dimension, quantile, key in self.integer_keys)
        return point


def _in_order(dimension: Dimension) -> tuple[Any, ...]:
    choices = dimension.feasible_points
    return tuple(sorted(choices)) if all(type(c) in (int, float) for c in choices) else choices


def _far_behind(scores: Sequence[Score]) -> list[bool]:
    """Which trials diverged, or ended with a loss or error a quarter above the best one's."""
    best = min(scores)
    limit = plateaus.worse_by(plateaus.FAR_BEHIND, best.final_value)
    return [score.has_diverged or score.final_value > limit for score in scores]


def _ranks(scores: Sequence[Score]) -> np.ndarray:
    """From 1 for the best. Ties share their mean rank."""
    order = {score: index for index, score in enumerate(sorted(set(scores)))}
    return stats.rankdata([order[score] for score in scores])
