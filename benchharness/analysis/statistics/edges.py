"""Finds the hparams whose best value may lie beyond those that a search tried."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from benchharness.analysis.statistics.inference import ALPHA
from benchharness.plan.dimension import Dimension, is_rate
from benchharness.results.formatting import format_value
from benchharness.results.records import FINISHED
from benchharness.results.study_results import Entry, Run

_OUTER_SHARE = 0.05
"""Of the span tried. An adaptive search crowds an edge, so its best is seldom the outermost."""
_MIN_VALUES = 3
_AT_MOST_ONE = re.compile(r"momentum|beta|\bb\d|fraction|dropout|smoothing")


@dataclasses.dataclass(frozen=True)
class Edge:
    key: str
    value: Any
    side: int
    """1 at the top of the values tried, and -1 at the bottom."""

    def __str__(self) -> str:
        end = "top" if self.side > 0 else "bottom"
        return f"{self.key} = {format_value(self.value)}, at the {end}"


def as_number(value: Any) -> float:
    """5.0 for `5%`, and NaN for what is no number."""
    if isinstance(value, str) and value.endswith("%"):
        with contextlib.suppress(ValueError):
            return float(value[:-1])
    is_number = type(value) is float or (type(value) is int and abs(value) < 1e308)
    return float(value) if is_number else math.nan


def edges_of(entry: Entry) -> list[Edge]:
    """Among many hparams, the best trial has some extreme value by chance more often than not.

    So only the learning rate, or an hparam that is searched alone, counts on its position alone.
    Any other also needs results that improve towards that edge.
    """
    runs = [run for run in entry.tuning if run.status in FINISHED]
    keys = dict.fromkeys(key for run in runs for key in run.point.hparams)
    varied = [key for key in keys if len({str(run.point.hparams.get(key)) for run in runs}) > 1]
    places = {
        key: found
        for key in varied
        if (found := _places(runs, key, entry.search.space.get(key))) is not None
    }
    edges = []
    for key, side in ((key, side) for key in places for side in (1, -1)):
        if not is_rate(key) and _is_natural_bound(entry, key, side):
            continue
        is_main = is_rate(key) or len(varied) == 1
        best = _best_at_edge(entry, runs, side * places[key], is_main)
        if best and (is_main or _improves_towards(runs, places, key, side)):
            edges.append(Edge(key, best.point.hparams[key], side))
    return edges


def open_edges(entry: Entry) -> list[Edge]:
    """Those that may have held it back: a search that settled had widened whatever it could."""
    widens = {key for key, dimension in entry.search.space.items() if dimension.widen}
    return [edge for edge in edges_of(entry) if not (entry.has_settled and edge.key in widens)]


def _places(runs: Sequence[Run], key: str, dimension: Dimension | None) -> np.ndarray | None:
    """Each run's value on its range's scale, or else its rank. None unless all are numbers."""
    numbers = np.array([as_number(run.point.hparams.get(key)) for run in runs])
    if not np.isfinite(numbers).all():
        return None
    if dimension and not dimension.feasible_points:
        return np.array([dimension.position(number) for number in numbers])
    distinct, ranks = np.unique(numbers, return_inverse=True)
    return ranks / max(len(distinct) - 1, 1)


def _best_at_edge(entry: Entry, runs: list[Run], places: np.ndarray, is_main: bool) -> Run | None:
    """A selected run at the top of `places`, if most repeats selected one at the top of theirs.

    For a main hparam, one is enough if no repeat went further.
    """
    repeats = np.array([run.repeat for run in runs])
    place_of = {id(run): place for run, place in zip(runs, places, strict=True)}

    def is_at_top(run: Run, tried: np.ndarray) -> bool:
        is_outer = tried.max() - place_of[id(run)] <= _OUTER_SHARE * np.ptp(tried)
        return len(set(tried)) >= _MIN_VALUES and is_outer

    outer = [run for run in entry.selected if is_at_top(run, places[repeats == run.repeat])]
    if 2 * len(outer) > len(entry.selected):
        return outer[0]
    return next((run for run in outer if is_main and place_of[id(run)] == places.max()), None)


def _is_natural_bound(entry: Entry, key: str, side: int) -> bool:
    """Whether the space ends where the hparam does, as far as its name and values tell."""
    tried = [run.point.hparams[key] for run in entry.tuning if key in run.point.hparams]
    dimension = entry.search.space.get(key, Dimension())
    ends = [end for end in (dimension.min, dimension.max) if end is not None]
    allowed = [as_number(value) for value in (*tried, *dimension.feasible_points, *ends)]
    if side < 0:
        return min(allowed) == 0 or (min(allowed) == 1 and all(type(v) is int for v in tried))
    if isinstance(tried[0], str):
        return max(allowed) == 100
    return max(allowed) == 1 and bool(_AT_MOST_ONE.search(key))


def _improves_towards(runs: list[Run], places: dict[str, np.ndarray], key: str, side: int) -> bool:
    """A one-sided test of the key's slope, in a regression of the trials' ranks on the hparams.

    The learning rate enters as a parabola, or its effect would drown the others. Trials that
    diverged or were pruned share the last rank.
    """
    order = {rank: index for index, rank in enumerate(sorted({run.rank for run in runs}))}
    ranks = stats.rankdata([order[run.rank] for run in runs])
    columns = [side * places[key], np.ones(len(runs))]
    columns += [places[name] ** power for name in places if is_rate(name) for power in (1, 2)]
    others = [places[name] for name in places if name != key and not is_rate(name)]
    if len(runs) >= 2 * (len(columns) + len(others)):
        columns += others
    design = np.column_stack(columns)
    slopes, _, size, _ = np.linalg.lstsq(design, ranks)
    if (freedom := len(runs) - size) < 1:
        return False
    variance = np.sum((ranks - design @ slopes) ** 2) / freedom
    error = math.sqrt(variance * np.linalg.pinv(design.T @ design)[0, 0])
    return bool(-slopes[0] > stats.t.isf(ALPHA / (len(others) + 1), freedom) * error)
