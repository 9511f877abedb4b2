"""The search of one algorithm on one workload: its repeats, and the trial of each point."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from benchharness.analysis.results.manifest import Point, Search, WorkloadPlan, digest, folder_name
from benchharness.analysis.results.records import read_record
from benchharness.analysis.results.study_results import Run, check_has_target
from benchharness.errors import InputError
from benchharness.storage.trial import TrialDirectory
from benchharness.studies.executors.jobs import PlannedTrial
from benchharness.studies.search import seeds, trials
from benchharness.studies.search.overrides import is_integer
from benchharness.studies.search.proposals import Proposer
from benchharness.studies.search.rounds import Rounds
from benchharness.studies.search.settings import Setting
from benchharness.studies.search.stored import StoredSearch, as_written
from benchharness.studies.search.transfer import Transfer
from benchharness.studies.search.widening import covering
from benchharness.studies.spec.fields import at
from benchharness.studies.spec.spaces import Hparams
from benchharness.studies.spec.study_file import Study
from benchharness.studies.spec.workloads import StudyWorkload
from benchharness.training.setup import TrialSetup
from benchharness.training.trial.checks import check_trial
from benchharness.training.trial.memory import TooLargeError


@dataclasses.dataclass
class Searcher:
    """
    Attributes:
        place: Where the study file defines it.
        stored: The search of the same names in the directory's plan, if there is one.
    """

    study: Study
    directory: Path
    workload: StudyWorkload
    plan: WorkloadPlan
    setting: Setting
    place: str
    checker: trials.Checker
    stored: StoredSearch | None

    def __post_init__(self) -> None:
        self.name, space = self.setting.algorithm.name, self.setting.space
        self.trials: dict[str, PlannedTrial] = {}
        """By the point's id."""
        self._is_begun = False
        self.rounds: list[Rounds] = []
        self.transfers: list[Transfer] = []
        self._integer_keys = frozenset(
            key for key in space.dimensions if is_integer(key, self.setting.ends[0])
        )
        self._search = Search(
            algorithm=self.name,
            folder=folder_name(self.name),
            space={},
            repeats=(),
            fixed=self.setting.fixed,
            first_space=space.dimensions,
            starts=space.starts,
            written=as_written(self.workload, self.setting.algorithm),
        )
        self._earlier: dict[str, list[tuple[Point, Path]]] = {}
        for point, path in self.stored.trials() if self.stored else ():
            self._earlier.setdefault(digest(point.hparams), []).append((point, path))

    def begin(self, budget: int, stored_points: Sequence[Sequence[Point]]) -> None:
        study, space, seed = self.study, self.setting.space, seeds.search_seed(self.study)
        is_adaptive, stored = study.search == "adaptive", dict(enumerate(stored_points))
        self.rounds = [
            Rounds(
                Proposer(space, is_adaptive, seed, repeat, self._integer_keys, self._allows),
                budget,
                study.prune,
                functools.partial(self._make_point, repeat),
                functools.partial(self._read_run, repeat),
                stored.get(repeat, ()) if space.dimensions else (),
            )
            for repeat in range(study.num_studies)
        ]

    def take_over(self, source: "Searcher") -> None:
        """With `tune_at`, in place of `begin`. `source` is at the scale that is tuned."""
        self.transfers = [
            Transfer(rounds, functools.partial(self._make_point, repeat), self.setting.at)
            for repeat, rounds in enumerate(source.rounds)
        ]
        self.transfers[0].check()

    def planned(self, may_grow: bool) -> Search:
        """`may_grow` says whether the searches of this workload may yet get more trials."""
        for transfer in self.transfers:
            transfer.advance(may_grow)
        repeats = [tuple(each.points) for each in self.rounds or self.transfers]
        is_open = [each.is_open for each in self.transfers] + [
            each.is_open or (may_grow and bool(self.setting.space.dimensions))
            for each in self.rounds
        ]
        ranges = self.setting.space.dimensions if self.rounds else {}
        tried = [point.hparams for points in repeats for point in points]
        return dataclasses.replace(
            self._search,
            space={key: covering(d, [point[key] for point in tried]) for key, d in ranges.items()},
            repeats=tuple(repeats),
            open_repeats=tuple(repeat for repeat, is_so in enumerate(is_open) if is_so),
        )

    def _make_point(self, repeat: int, index: int, values: Hparams) -> Point:
        with at(self.place):
            hparams, target = self.setting.at(values), self.workload.target
            seed = seeds.tuning_seed(self.study, repeat, index)
            setup = trials.set_up(hparams | {"rng_seed": seed}, self.workload.options)
            kind = None if self.setting.space.dimensions else index  # Listed points differ more.
            label, stored_id = f"{self.name} on {self.plan.name}", self._stored_id(values, setup)
            self._is_begun |= bool(stored_id)
            packing = self.checker.check(setup, target, label, kind, self._is_begun)
            point = Point(
                id=stored_id or trials.identity(setup),
                hparams=values,
                num_train_steps=setup.num_steps,
                examples_per_step=setup.config.training.examples_per_step,
            )
            trials.check_can_reuse(self._path(repeat, index, point), setup, target, not self.trials)
        self.trials[point.id] = PlannedTrial(hparams, setup.options, packing)
        return point

    def _stored_id(self, values: Hparams, setup: TrialSetup) -> str | None:
        """Another release would hash the same trial differently, so a stored point keeps its id."""
        earlier = self._earlier.get(digest(values), [])
        for point, path in earlier:
            if TrialDirectory(path).is_used():
                return point.id if trials.holds(path, setup) else None
        is_migrated = self.stored and not self.stored.search.written
        return earlier[0][0].id if earlier and is_migrated else None

    def _read_run(self, repeat: int, index: int, point: Point) -> Run:
        with at(self.place):
            record = read_record(self._path(repeat, index, point))
            check_has_target(self.plan, record)
        seed = seeds.tuning_seed(self.study, repeat, index)
        return Run(self.plan, self.name, "tune", repeat, point, seed, record)

    def _path(self, repeat: int, index: int, point: Point) -> Path:
        seed = seeds.tuning_seed(self.study, repeat, index)
        return self.directory / self.plan.trial_folder(self._search, point, seed)

    def _allows(self, values: Hparams) -> bool:
        ranges = self.setting.space.dimensions
        if any(values[key] == 0 for key in self._integer_keys if ranges[key].scaling == "log"):
            return False  # Rounding has left the range's scale.
        try:
            check_trial(trials.set_up(self.setting.at(values), self.workload.options), True)
        except InputError as error:
            return isinstance(error, TooLargeError)  # Points must not depend on the machine.
        return True
