"""The points of a search's next round: a pure function of the seed and the results so far."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.stats import qmc

from benchharness.analysis.statistics import plateaus
from benchharness.plan.dimension import Dimension
from benchharness.plan.manifest import digest
from benchharness.plan.spaces import MAX_SKIPS, Hparams, Space, as_hparam, value_at
from benchharness.studies.search import widening
from benchharness.studies.search.lengths import round_size
from benchharness.studies.search.scores import Score, Tried, far_behind, ranks_of
from benchharness.studies.search.surrogate import Prior, Surrogate, scores_by_excess, scores_by_rank

_MAX_REFUSED = 200
_TRIALS_TO_TRUST = 12
"""From here on, each round also tries the point that the model believes in."""
_PULL_OF_THE_START = 0.3
"""Values tell more than ranks, so with them the prior counts for less."""


@dataclasses.dataclass(frozen=True)
class Proposer:
    """One repeat of one search.

    Attributes:
        allows: Whether a point's hparams are valid.
        by_values: Whether the model sees the trials' final values, and not only their ranks.
        earlier: The trials of the searches that this one starts from.
    """

    space: Space
    is_adaptive: bool
    seed: int
    repeat: int
    integer_keys: frozenset[str] = frozenset()
    allows: Callable[[Hparams], bool] = lambda point: True
    by_values: bool = False
    earlier: Tried = dataclasses.field(default_factory=Tried)

    @property
    def uses_results(self) -> bool:
        dimensions = self.space.dimensions.values()
        return any(self.is_adaptive or dimension.widen for dimension in dimensions)

    def propose(
        self, points: Sequence[Hparams], scores: Sequence[Score], count: int
    ) -> list[Hparams]:
        """The next `count` points, or fewer if the space is a list that ends."""
        tried = self.earlier.followed_by(points, scores)
        if not (self.uses_results and tried.points):
            is_centred = self.is_adaptive and self.space.starts
            return self._near_start(count) if is_centred else self._halton(len(points), count)
        if not points:
            return self._near_earlier(tried, count)
        points, scores = tried.points, tried.comparable_scores()
        best = points[int(ranks_of(scores).argmin())]
        rate = self._rate_to_probe(points, best, scores)
        model = self._model(tried) if self.is_adaptive else None
        # An hparam that hardly matters is often at an edge in the best trial, by chance.
        has_belief = model and self.by_values and len(points) >= _TRIALS_TO_TRUST
        believed = self._believed(model, tried) if model and has_belief else []
        leader = (believed or [best])[0] | ({self._rate: best[self._rate]} if self._rate else {})
        ranges, ends = self._widened(points, leader, rate)
        # The model cannot know what lies beyond all that was tried, so one trial goes and looks.
        unknown = {
            key: end for key, end in ends.items() if key == self._rate or not self._has_start(key)
        }
        chosen = [leader | unknown] if unknown else []
        if lower := self._rate_below_plateau(points, scores):
            chosen.append(best | {self._rate: lower})
        if model:
            own = (point for point, age in zip(points, tried.ages, strict=True) if not age)
            chosen += [point for point in believed if point not in (*own, *chosen)]
            return self._by_model(model, tried, ranges, chosen, count)
        moved = {key: self._moved(key, ranges[key], best[key]) for key in ranges}
        others = dataclasses.replace(self, space=Space(moved))._halton(len(points), count)
        return (chosen + others)[:count]

    def select(self, points: Sequence[Hparams], scores: Sequence[Score], among: list[int]) -> int:
        """The index of the point that the model expects most of. One trial's own result is luck."""
        model = self._model(self.earlier.followed_by(points, scores))
        return among[model.mean(np.array([self._positions(points[i]) for i in among])).argmin()]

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

    def _near_earlier(self, tried: Tried, count: int) -> list[Hparams]:
        """The neighbour's best region, at other rates too, since the best rate moves most."""
        chosen = self._believed(model := self._model(tried), tried)
        if chosen and self._may_probe_rates:
            others = ({self._rate: float(f"{f * chosen[0][self._rate]:.5g}")} for f in (0.5, 2))
            chosen += filter(self.allows, [chosen[0] | other for other in others])
        return self._by_model(model, tried, self._covering(tried), chosen, count)[:count]

    def _rate_to_probe(
        self, points: Sequence[Hparams], best: Hparams, scores: Sequence[Score]
    ) -> float | None:
        if not self._may_probe_rates:
            return None
        rates = [point[self._rate] for point in points]
        failed = itertools.compress(rates, far_behind(scores))
        # Rates far too low all give much the same loss, so one round's ranks may be just noise.
        is_highest_poor = ranks_of(scores)[np.argmax(rates)] > 2 / 3 * len(points)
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
        has_looked_higher = any(far_behind(scores)) or len(points) > round_size(0)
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

    def _model(self, tried: Tried) -> Surrogate:
        x, prior = np.array([self._positions(point) for point in tried.points]), self._prior()
        if self.by_values and 0 < tried.typical_excess < 1:  # Else most tied, or diverged.
            scores = scores_by_excess(np.array(tried.excess), tried.typical_excess)
            prior = dataclasses.replace(prior, curvature=_PULL_OF_THE_START * prior.curvature)
        else:
            scores = scores_by_rank(ranks_of(tried.comparable_scores()))
        return Surrogate(prior, x, scores, np.array(tried.ages))

    def _covering(self, tried: Tried) -> dict[str, Dimension]:
        return {
            key: dimension.covering(point[key] for point in tried.points)
            for key, dimension in self.space.dimensions.items()
        }

    def _believed(self, model: Surrogate, tried: Tried) -> list[Hparams]:
        """The middle of the region that is nearly best, unless its hparams do not go together."""
        ranges, rng = self._covering(tried), self._rng(-len(tried.points))
        low, high = np.array([self._bounds(key, ranges[key]) for key in self._keys]).T
        point = self._point(model.centre(rng, low, high), ranges)
        return [point] if self.allows(point) else []

    def _by_model(
        self,
        model: Surrogate,
        tried: Tried,
        ranges: dict[str, Dimension],
        chosen: list[Hparams],
        count: int,
    ) -> list[Hparams]:
        rng = self._rng(len(tried.points))
        points = [point for point, age in zip(tried.points, tried.ages, strict=True) if not age]
        low, high = np.array([self._bounds(key, ranges[key]) for key in self._keys]).T
        size = Space(ranges).size(self.integer_keys)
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
            chosen.append(next(valid, tried.points[0]))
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
