"""The follow-ups that retest other points than a finished search selected.

`sensitivity` scales one hparam of the selected point. `tuning_curve` takes the points that
shorter searches would have selected.
"""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.merging import flatten
from benchharness.plan.dimension import is_rate
from benchharness.plan.manifest import Origin, Point, Search, folder_name
from benchharness.plan.spaces import RATE, value_of
from benchharness.results.records import FINISHED
from benchharness.results.study_results import select
from benchharness.studies.planning.searching import Searcher
from benchharness.studies.search.transfer import rates_of
from benchharness.studies.spec.study_file import Study

FACTORS = (0.25, 0.5, 1.0, 2.0, 4.0)
_FEWEST_TRIALS = 4
_COMPLEMENT = "1 - "
_MOMENTUM = re.compile(r"(?<![^_.])(b(eta)?_?\d|beta|betas\.\d|momentum|ema_decay)$")


class Retests:
    """Those of one search. `peers` are all the algorithms on its workload."""

    def __init__(self, searcher: Searcher, peers: Sequence[Searcher], goes_on: bool) -> None:
        self.searcher, study = searcher, searcher.study
        found = {name: _key_for(name, searcher) for name in study.sensitivity}
        self.keys = {name: key for name, key in found.items() if key}
        """For each name under `sensitivity` that it has, its own key."""
        # Twice a momentum of 0.9 is no momentum. Half its memory is.
        self._labels = [
            _COMPLEMENT * any(_is_momentum(key, peer) for peer in peers) + key
            for key in dict.fromkeys(self.keys.values())
        ]
        stored = searcher.stored.workload.follow_ups if goes_on and searcher.stored else ()
        self._stored = {search.origin: search for search in stored}
        self._choices: dict[tuple[int, int], Point | None] = {}
        """By the repeat and its number of trials, which may still grow for a list of points."""
        self._points: dict[tuple[Origin, int, str], tuple[Point, ...]] = {}
        """By the repeat and the id of its choice."""

    @property
    def has_tuning_curve(self) -> bool:
        """A search that goes on from another has had more trials than its own."""
        searcher, space = self.searcher, self.searcher.setting.space
        is_own = not (searcher.plan.tuned_at or searcher.plan.starts_from)
        has_choice = bool(space.dimensions) or len(space.listed) > 1
        return searcher.study.tuning_curve and is_own and has_choice

    def planned(self, search: Search, budget: int) -> list[Search]:
        """A repeat has no point until that of `search` has finished."""
        if not (origins := list(self._origins(budget))):
            return []
        selected = dict(self._selected(search))
        return [self._follow_up(search, origin, selected) for origin in origins]

    def _origins(self, budget: int) -> Iterator[Origin]:
        name, space = self.searcher.algorithm.name, self.searcher.setting.space
        for label in self._labels:
            for factor in FACTORS:
                yield Origin(kind="sensitivity", algorithm=name, label=label, amount=factor)
        if self.has_tuning_curve:
            most = budget if space.dimensions else min(budget, len(space.listed))
            fewer = (_FEWEST_TRIALS * 2**power for power in range(most.bit_length()))
            for count in (*(count for count in fewer if count < most), most):
                yield Origin(kind="tuning_curve", algorithm=name, amount=count)

    def _selected(self, search: Search) -> Iterator[tuple[int, Point | None]]:
        """For each repeat that has finished. One that always diverged has no point."""
        for repeat, points in enumerate(search.repeats):
            if repeat in search.open_repeats:
                continue
            if (key := (repeat, len(points))) not in self._choices:
                runs = [self.searcher.read_run(repeat, *pair) for pair in enumerate(points)]
                if any(run.status not in FINISHED for run in runs):
                    continue
                run = select(runs, dict(enumerate(search.selected)).get(repeat))
                self._choices[key] = run.point if run else None
            yield repeat, self._choices[key]

    def _follow_up(
        self, search: Search, origin: Origin, selected: dict[int, Point | None]
    ) -> Search:
        repeats = range(len(search.repeats))
        outline = Search(
            algorithm=search.algorithm,
            folder=folder_name(f"{search.algorithm} (follow-ups)"),
            space={},
            repeats=((),) * len(repeats),
            origin=origin,
        )
        try:
            points = tuple(self._known_point(origin, r, selected.get(r)) for r in repeats)
        except InputError as error:  # Only the selected value tells whether its multiple is valid.
            return dataclasses.replace(outline, refusal=str(error).removesuffix("."))
        waiting = tuple(repeat for repeat in repeats if repeat not in selected)
        return dataclasses.replace(outline, repeats=points, open_repeats=waiting)

    def _known_point(self, origin: Origin, repeat: int, own: Point | None) -> tuple[Point, ...]:
        if own and (origin, repeat, own.id) not in self._points:
            self._points[origin, repeat, own.id] = self._point(origin, repeat, own)
        return self._points[origin, repeat, own.id] if own else ()

    def _point(self, origin: Origin, repeat: int, selected: Point) -> tuple[Point, ...]:
        values = dict(selected.hparams)
        if origin.kind == "tuning_curve":
            if not (earlier := self._selected_after(origin, repeat)):
                return ()
            values = dict(earlier.hparams)
        elif origin.amount != 1:
            key = origin.label.removeprefix(_COMPLEMENT)
            values[key] = _scaled(value_of(key, self.searcher.hparams_at(values)), origin)
        return (selected if values == selected.hparams else self.searcher.point_to_retest(values),)

    def _selected_after(self, origin: Origin, repeat: int) -> Point | None:
        """A stored choice stands, since another machine may round the model differently."""
        rounds, stored = self.searcher.rounds[repeat], self._stored.get(origin)
        rounds.has_finished()  # It reads the trials.
        tried = [point.hparams for point in rounds.points]
        for point in dict(enumerate(stored.repeats)).get(repeat, ()) if stored else ():
            if rounds.selects_by_model and origin.amount < rounds.budget and point.hparams in tried:
                return point
        return rounds.best_after(int(origin.amount))


def check_are_of_use(study: Study, everyone: Sequence[Retests]) -> None:
    for name in study.sensitivity:
        if not any(name in each.keys for each in everyone):
            searchers = (each.searcher for each in everyone)
            known = {k for each in searchers for k in flatten(each.hparams_at(each.typical()))}
            known |= {key.removeprefix("opt_hparams.").removeprefix("lr_hparams.") for key in known}
            hint = "" if name in known else suggestion(name, known)
            raise InputError(
                f"sensitivity has {name}, but no algorithm has that as a number other than 0.{hint}"
            )
    if study.tuning_curve and not any(each.has_tuning_curve for each in everyone):
        raise InputError("tuning_curve needs an algorithm that is tuned.")


def _key_for(name: str, searcher: Searcher) -> str | None:
    """`beta1` is `opt_hparams.beta1`, and the rate is whichever key the algorithm has for it."""
    point = searcher.typical()
    built = searcher.hparams_at(point)
    keys = [name, f"opt_hparams.{name}", f"lr_hparams.{name}"]
    if name == RATE or (is_rate(name) and "." not in name):
        keys = [*filter(None, [searcher.setting.space.rate]), *rates_of(point, built)]
    for key in keys:
        number = _number(value_of(key, built))
        is_scalable = number or (number == 0 and key in searcher.setting.space.keys)
        if is_scalable and not searcher.engine.ignores(key, built):
            return key
    return None


def _is_momentum(key: str, searcher: Searcher) -> bool:
    """By the scale of its range, or else by its name and size."""
    space = searcher.setting.space
    if key in space.dimensions and space.dimensions[key].scaling == "one_minus_log":
        return True
    if not _MOMENTUM.search(key) or "one_minus" in key:
        return False
    values = (_number(value_of(key, searcher.hparams_at(end))) for end in space.extremes())
    return 0.5 <= max(value or 0 for value in values) < 1


def _number(value: Any) -> float | None:
    """5.0 for `5%`."""
    if isinstance(value, str) and re.fullmatch(r"(\d+\.?\d*|\.\d+)%", value):
        return float(value.removesuffix("%"))
    return value if type(value) in (int, float) and math.isfinite(value) else None


def _scaled(value: Any, origin: Origin) -> Any:
    key, number = origin.label.removeprefix(_COMPLEMENT), _number(value)
    if number is None:
        raise InputError(f"a selected {key} is {value}, which is not a number")
    if key != origin.label:
        if (scaled := round(1 - origin.amount * (1 - number), 12)) < 0:
            raise InputError(f"{key} would be below 0")
        return scaled
    if isinstance(value, str):
        return f"{origin.amount * number:g}%"
    if type(value) is not int or is_rate(key):
        return origin.amount * value
    if value and not round(origin.amount * value):
        raise InputError(f"{key} would round to 0")
    return round(origin.amount * value)
