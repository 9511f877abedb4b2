"""The search of one algorithm on one workload: its repeats, and the trial of each point."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

from benchharness.engines.protocol import Engine
from benchharness.errors import InputError
from benchharness.plan.entries import Algorithm, Setting, Workload
from benchharness.plan.fields import at
from benchharness.plan.identity import TrialSpec
from benchharness.plan.manifest import (
    MIN_LOCAL_TRIALS,
    Origin,
    Point,
    Search,
    Size,
    WorkloadPlan,
    digest,
    folder_name,
)
from benchharness.plan.spaces import Hparams, as_hparam, is_integer
from benchharness.results.records import Record
from benchharness.results.study_results import Run, check_has_target
from benchharness.storage.trial import TrialDirectory
from benchharness.studies.planning import seeds
from benchharness.studies.planning.stored import StoredSearch, as_written
from benchharness.studies.search.proposals import Proposer
from benchharness.studies.search.rounds import Rounds
from benchharness.studies.search.scores import Tried
from benchharness.studies.search.transfer import Transfer
from benchharness.studies.spec.study_file import Study


def outline_of(workload: Workload) -> WorkloadPlan:
    """Its plan, without any search."""
    return WorkloadPlan(
        name=workload.name,
        folder=folder_name(workload.name),
        target=workload.target,
        max_train_secs=workload.max_train_secs,
        variation=workload.variation,
        cell=workload.cell,
        searches=(),
    )


def _point_of(spec: TrialSpec, values: Hparams) -> Point:
    return Point(
        id=spec.id,
        fingerprint=spec.fingerprint,
        hparams=values,
        num_train_steps=spec.num_steps,
        examples_per_step=spec.examples_per_step,
    )


@dataclasses.dataclass
class Searcher:
    """`stored` is the search of the same names in the directory's plan, if there is one."""

    study: Study
    directory: Path
    code_hash: str
    read: Callable[[Path], Record]
    engine: Engine
    workload: Workload
    algorithm: Algorithm
    setting: Setting
    stored: StoredSearch | None
    origin: Origin | None = None

    def __post_init__(self) -> None:
        self.plan, space = outline_of(self.workload), self.setting.space
        self.place = f"{self.study.path.name}: {self.algorithm.key} on {self.workload.key}"
        self.specs: dict[str, TrialSpec] = {}
        """By the point's id."""
        self.rounds: list[Rounds] = []
        self._transfers: list[Transfer] = []
        self._resolved: dict[str, TrialSpec] = {}
        self._search = Search(
            algorithm=self.algorithm.name,
            folder=folder_name(self.algorithm.name),
            space={},
            repeats=(),
            fixed=self.setting.fixed,
            first_space=space.dimensions,
            listed=space.listed,
            starts=space.starts,
            written=as_written(self.workload, self.algorithm),
            code=self.code_hash,
            origin=self.origin,
        )
        self._earlier: dict[str, list[tuple[Point, Path]]] = {}
        for point, path in self.stored.trials() if self.stored else ():
            self._earlier.setdefault(digest(point.hparams), []).append((point, path))
        with at(self.place):
            first, *_ = map(self.hparams_at, space.extremes())
            for end in space.extremes() if self.plan.cell and self.plan.cell.data else ():
                self._check_holds_data(self._resolve(end))
        self._integer_keys = frozenset(key for key in space.dimensions if is_integer(key, first))

    def begin(
        self, budget: int, num_repeats: int, source: "Searcher | None", goes_on: bool
    ) -> None:
        """Begins the repeats that it does not have yet.

        Args:
            source: The search that it starts from, whose repeats must have finished.
            goes_on: Whether its stored points stand.
        """
        if len(self.rounds) >= num_repeats:
            return
        study, space, seed = self.study, self.setting.space, seeds.search_seed(self.study)
        if study.selection == "model" and space.starts:
            space = space.for_run(self.size.num_steps)
        stored = self.stored.search if goes_on and self.stored and space.dimensions else None
        for repeat in range(len(self.rounds), num_repeats):
            proposer = Proposer(
                space,
                study.search == "adaptive",
                seed,
                repeat,
                self._integer_keys,
                self._allows,
                by_values=study.selection == "model",
                earlier=source.rounds[repeat].tried() if source else Tried(),
            )
            rounds = Rounds(
                proposer,
                budget,
                study.prune,
                functools.partial(self._make_point, repeat),
                functools.partial(self.read_run, repeat),
                dict(enumerate(stored.repeats)).get(repeat, ()) if stored else (),
                dict(enumerate(stored.selected)).get(repeat) if stored else None,
            )
            rounds.advance()
            self.rounds.append(rounds)

    def can_start_from(self, source: "Searcher") -> bool:
        own, other = self.setting.space.dimensions, source.setting.space.dimensions
        is_long = self.study.num_trials > MIN_LOCAL_TRIALS
        return self.study.search == "adaptive" and is_long and bool(own) and own == other

    def take_over(self, source: "Searcher", factors: tuple[float, ...]) -> None:
        """In place of `begin`: tries the point that `source` selects, at `factors` of its rate."""
        for repeat in range(len(self._transfers), len(source.rounds)):
            make_point = functools.partial(self._make_point, repeat)
            transfer = Transfer(source.rounds[repeat], make_point, self.hparams_at, factors)
            self._transfers.append(transfer)
        if not self._transfers:
            self.example()
        elif not self.specs:
            with at(self.place):
                point = self._transfers[0].example()
            self._make_point(0, 0, point)  # So that a mistake shows before the first trial.

    def example(self) -> TrialSpec:
        """A trial like those that it will run. It is checked, though the search has not begun."""
        if not self.specs:
            self._make_point(0, 0, self.typical())
        return next(iter(self.specs.values()))

    @functools.cached_property
    def size(self) -> Size:
        with contextlib.suppress(InputError):  # Then the first trials will say what is wrong.
            spec = self._resolve(self.typical())
            return Size(**{name: getattr(spec, name) for name in vars(Size())})
        return Size()

    def point_to_retest(self, values: Hparams) -> Point:
        """One that has no tuning trial."""
        spec = self._resolve(values)
        self._check_holds_data(spec)
        self.specs.setdefault(spec.id, spec)
        return _point_of(spec, values)

    def has_finished(self, num_repeats: int) -> bool:
        begun = self.rounds[:num_repeats]
        return len(begun) == num_repeats and all(rounds.has_finished() for rounds in begun)

    def has_crashed(self) -> bool:
        return any(rounds.has_crashed() for rounds in self.rounds)

    def planned(self, may_grow: bool, num_repeats: int) -> Search:
        """`may_grow` says whether the searches of this workload may yet get more trials."""
        for rounds in self.rounds:
            rounds.advance()
        for transfer in self._transfers:
            transfer.advance(may_grow)
        ranges = self.setting.space.dimensions if not self._transfers else {}
        repeats = self.rounds or self._transfers
        waiting = num_repeats - len(repeats)
        tried = [point.hparams for each in repeats for point in each.points]
        is_open = [each.is_open or (may_grow and bool(ranges)) for each in repeats]
        selected: list[int | None] = []
        for index, rounds in enumerate(self.rounds):
            if rounds.selects_by_model:
                is_open[index] |= not rounds.has_finished()
                selected.append(None if is_open[index] else rounds.choice())
        return dataclasses.replace(
            self._search,
            space={key: own.covering(point[key] for point in tried) for key, own in ranges.items()},
            repeats=(*(tuple(each.points) for each in repeats), *[()] * waiting),
            open_repeats=tuple(i for i, is_so in enumerate(is_open + [True] * waiting) if is_so),
            selected=tuple(selected),
        )

    def typical(self) -> Hparams:
        space = self.setting.space
        starts = {key: as_hparam(space.dimensions[key], at) for key, at in space.starts.items()}
        return space.points(1, 0, 0, self._integer_keys)[0] | starts

    def hparams_at(self, values: Hparams) -> Hparams:
        return self.engine.complete(self.setting.fixed, values)

    def _resolve(self, values: Hparams) -> TrialSpec:
        """A proposal is checked and then made a point, and resolving it costs as a short trial."""
        if (key := digest(values)) not in self._resolved:
            self._resolved[key] = self.engine.resolve(self.hparams_at(values) | {"rng_seed": 0})
        return self._resolved[key]

    def _make_point(self, repeat: int, index: int, values: Hparams) -> Point:
        with at(self.place):
            seed = seeds.tuning_seed(self.study, repeat, index)
            spec = self._resolve(values).with_seed(seed)
            stored, is_first = self._stored_point(values, spec), not self.specs
            if is_first or not (
                repeat or self.setting.space.dimensions
            ):  # Listed points differ more.
                self.engine.check(self.algorithm, spec, bool(stored))
            point = _point_of(spec, values)
            if stored:
                point = dataclasses.replace(point, id=stored.id, fingerprint=stored.fingerprint)
            if TrialDirectory(path := self._path(repeat, index, point)).is_used():
                self.engine.check_reuse(path, spec, is_first)
            if stored:
                self._check_same_origin(stored, spec)
        self.specs[point.id] = spec
        return point

    def _check_holds_data(self, spec: TrialSpec) -> None:
        if not ((cell := self.plan.cell) and cell.data):
            return
        if cell.tokens_per_example not in (0, spec.tokens_per_example):
            raise InputError(
                f"it has {spec.tokens_per_example:,} tokens an example, and the budget of "
                f"{cell.data} is for {cell.tokens_per_example:,}. To compare lengths, put them "
                "under vary."
            )
        if spec.examples_per_step != (cell.examples_per_step or 1):
            raise InputError(
                f"it has {spec.examples_per_step:,} examples a step, and the budget of {cell.data} "
                "is for the workload's batch size. To compare batch sizes, put them under vary."
            )

    def _stored_point(self, values: Hparams, spec: TrialSpec) -> Point | None:
        """That with the same settings. It keeps its id, which another release may have given it."""
        earlier = self._earlier.get(digest(values), [])
        for point, path in earlier:
            if TrialDirectory(path).is_used():
                is_same = dataclasses.replace(spec, fingerprint=point.fingerprint).id == point.id
                return point if is_same or self.engine.holds(path, spec) else None
        # A point of format 1 or 2 has no fingerprint. Its id also decides which shard runs it.
        is_unchanged = self.stored and self.stored.search.written in ("", self._search.written)
        return next((point for point, _ in earlier if is_unchanged and not point.fingerprint), None)

    def _check_same_origin(self, stored: Point, spec: TrialSpec) -> None:
        """A search must not mix trials of other data, code or initial weights."""
        for name, before in stored.fingerprint.items():
            is_allowed = name == "code" and self.study.preferences.allow_code_change
            if spec.fingerprint.get(name) != before and not is_allowed:
                raise InputError(
                    f"its trials in {self.directory} were trained with other {name}. Put back what "
                    "they had, delete them, or use another directory."
                )

    def read_run(self, repeat: int, index: int, point: Point) -> Run:
        with at(self.place):
            record = self.read(self._path(repeat, index, point))
            check_has_target(self.plan.target, record)
        seed = seeds.tuning_seed(self.study, repeat, index)
        return Run(self.plan, self.algorithm.name, "tune", repeat, point, seed, record)

    def _path(self, repeat: int, index: int, point: Point) -> Path:
        seed = seeds.tuning_seed(self.study, repeat, index)
        return self.directory / self.plan.trial_folder(self._search, point, seed)

    def _allows(self, values: Hparams) -> bool:
        ranges = self.setting.space.dimensions
        if any(values[key] == 0 for key in self._integer_keys if ranges[key].scaling == "log"):
            return False  # Rounding has left the range's scale.
        try:
            self._resolve(values)
        except InputError:
            return False
        return True
