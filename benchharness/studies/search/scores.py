"""How a search sees its finished trials, and those of the searches that it starts from."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from benchharness.analysis.statistics import plateaus
from benchharness.plan.spaces import Hparams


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


@dataclasses.dataclass(frozen=True)
class Tried:
    """Points with their scores.

    Attributes:
        excess: How far each final value is behind the best of its own search, relative to their
            size: from 0 to 1, and above 1 for a divergence. It compares across budgets and scales.
        ages: 0 for a trial of this search, 1 for one of the search that it starts from, and so on.
    """

    points: tuple[Hparams, ...] = ()
    scores: tuple[Score, ...] = ()
    excess: tuple[float, ...] = ()
    ages: tuple[int, ...] = ()

    def followed_by(self, points: Sequence[Hparams], scores: Sequence[Score]) -> "Tried":
        """With the trials of a further search."""
        return Tried(
            (*self.points, *points),
            (*self.scores, *scores),
            (*self.excess, *_excess(scores)),
            (*(age + 1 for age in self.ages), *[0] * len(points)),
        )

    def comparable_scores(self) -> Sequence[Score]:
        """Each final value as a multiple of its search's best, if there are several searches."""
        if not any(self.ages):
            return self.scores
        ratios = ((1 + excess) / max(1 - excess, 1e-9) for excess in self.excess)
        return [
            score if score.has_diverged else Score(False, ratio + 1e-9 * age, ratio + 1e-9 * age)
            for score, ratio, age in zip(self.scores, ratios, self.ages, strict=True)
        ]

    @property
    def typical_excess(self) -> float:
        """Of the first search, which looked everywhere."""
        return float(np.median(np.array(self.excess)[np.equal(self.ages, max(self.ages))]))


def _excess(scores: Sequence[Score]) -> list[float]:
    best = min((score.final_value for score in scores if not score.has_diverged), default=0.0)
    return [
        1 + rank / len(scores)
        if score.has_diverged or not math.isfinite(score.final_value)
        else (score.final_value - best) / (abs(score.final_value) + abs(best) or 1)
        for score, rank in zip(scores, ranks_of(scores), strict=True)
    ]


def far_behind(scores: Sequence[Score]) -> list[bool]:
    """Which trials diverged, or ended with a loss or error a quarter above the best one's."""
    best = min(scores)
    limit = plateaus.worse_by(plateaus.FAR_BEHIND, best.final_value)
    return [score.has_diverged or score.final_value > limit for score in scores]


def ranks_of(scores: Sequence[Score]) -> np.ndarray:
    """From 1 for the best. Ties share their mean rank."""
    order = {score: index for index, score in enumerate(sorted(set(scores)))}
    return stats.rankdata([order[score] for score in scores])
