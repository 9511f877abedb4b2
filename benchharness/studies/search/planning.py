"""Turns a study into its checked trials. Nothing here writes."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchharness.analysis.results.manifest import (
    Manifest,
    WorkloadPlan,
    folder_name,
    is_study,
    read_manifest,
)
from benchharness.registry.plugins import load_plugins, source_files
from benchharness.studies.executors.jobs import Plan
from benchharness.studies.search import presets, seeds, setting_checks, trials
from benchharness.studies.search.growth import grow
from benchharness.studies.search.searching import Searcher
from benchharness.studies.search.settings import Setting
from benchharness.studies.search.stored import stored_searches
from benchharness.studies.spec.fields import at
from benchharness.studies.spec.study_file import Algorithm, Study
from benchharness.studies.spec.workloads import StudyWorkload
from benchharness.training.step.rates import Rates
from benchharness.training.trial.checks import check_trial
from benchharness.training.trial.memory import TooLargeError


class Planner:
    """Plans as far as the finished trials allow. Ask again after a round, for the next one.

    A family is a workload of the file with all its scales, budgets and varied values. Its searches
    are compared with each other, so they are all kept as stored or all resolved anew, and all get
    the same number of trials.
    """

    def __init__(self, study: Study, directory: Path, allow_code_change: bool) -> None:
        with at(f"{study.path.name}: plugins"):
            load_plugins(study.plugins)
        self.study, self._directory = study, directory
        self._code = tuple(source_files(study.plugins))
        self._before = read_manifest(directory) if is_study(directory) else None
        self._stored = stored_searches(directory, self._before)
        self._checker = trials.Checker(study.pack)
        self._searchers: dict[str, list[Searcher]] = {}
        self._families: dict[str, list[StudyWorkload]] = {}
        for workload in study.workloads:
            options = dataclasses.replace(
                workload.options,
                plugin=(),  # Hash only the plugins that a trial uses.
                allow_code_change=allow_code_change or workload.options.allow_code_change,
            )
            own = dataclasses.replace(workload, options=options)
            self._families.setdefault(workload.family, []).append(own)
        self._warnings: list[str] = []
        with self._noting_warnings():
            for family in self._families.values():
                self._begin(family)

    def plan(self) -> Plan:
        study, planned = self.study, {}
        for family in self._families.values():
            searchers = [each for workload in family for each in self._searchers[workload.name]]
            tuned = [each.rounds for each in searchers if each.rounds]
            may_grow, budget = grow(tuned, study.max_trials), tuned[0][0].budget
            for workload in family:
                planned[workload.name] = dataclasses.replace(
                    _outline(workload),
                    num_trials=budget if budget > study.num_trials else None,
                    searches=tuple(s.planned(may_grow) for s in self._searchers[workload.name]),
                )
        workloads = tuple(planned[workload.name] for workload in study.workloads)
        lengths = (len(points) for w in workloads for s in w.searches for points in s.repeats)
        manifest = Manifest(
            name=study.path.stem,
            tuning_seeds=seeds.tuning_seeds(study, max(study.num_trials, *lengths)),
            retest_seeds=seeds.retest_seeds(study),
            candidates=study.candidates,
            baseline=study.baseline,
            search=study.search,
            prune=study.prune,
            num_trials=study.num_trials,
            max_trials=study.max_trials,
            setup_warnings=tuple(self._warnings),
            redraws=study.redraws,
            settings=study.settings,
            workloads=workloads,
        )
        known = {
            (name, point): trial
            for name, searchers in self._searchers.items()
            for searcher in searchers
            for point, trial in searcher.trials.items()
        }
        keeps_all = study.keeps_all_checkpoints
        return Plan(self._directory, manifest, study.plugins, known, keeps_all, self._code)

    def _begin(self, family: Sequence[StudyWorkload]) -> None:
        stored = [self._stored_settings(workload) for workload in family]
        is_kept = None not in stored
        for workload, kept in zip(family, stored, strict=True):
            settings = kept if is_kept and kept else self._resolved(workload, family)
            self._warn_of_choices(workload, settings)
            self._searchers[workload.name] = [self._searcher(workload, s) for s in settings]
        searchers = [each for workload in family for each in self._searchers[workload.name]]
        goes_on = is_kept and all(map(self._has_stored_course, searchers))
        budget = self.study.num_trials
        if goes_on and searchers[0].stored:
            reached = searchers[0].stored.workload.num_trials or 0
            budget = max(budget, min(reached, self.study.max_trials or 0))
        for searcher in searchers:
            if not searcher.plan.tuned_at:
                stored_search = searcher.stored.search if goes_on and searcher.stored else None
                searcher.begin(budget, stored_search.repeats if stored_search else ())
                for rounds in searcher.rounds:
                    rounds.advance()
        for searcher in searchers:
            if (cell := searcher.plan.cell) and cell.tuned_at:
                sources = self._searchers[dataclasses.replace(cell, scale=cell.tuned_at).name]
                with at(searcher.place):
                    searcher.take_over(next(s for s in sources if s.name == searcher.name))

    def _has_stored_course(self, searcher: Searcher) -> bool:
        """Whether its stored points were chosen for the same question, and in the same way."""
        before, study = self._before, self.study
        assert before and searcher.stored
        return (
            (before.search, before.prune) == (study.search, study.prune)
            and before.tuning_seeds[0][0] == seeds.tuning_seed(study, 0, 0)
            and searcher.stored.workload.tuned_at == searcher.plan.tuned_at
            and dataclasses.replace(searcher.stored.workload.target, margin=None)
            == dataclasses.replace(searcher.plan.target, margin=None)
        )

    def _stored_settings(self, workload: StudyWorkload) -> list[Setting] | None:
        """None unless every search on it is stored, and still as the file asks."""
        settings = []
        for algorithm in self._algorithms_on(workload):
            stored = self._stored.get((workload.name, algorithm.name))
            with at(self._place(workload, algorithm)):
                setting = stored and stored.setting(workload, algorithm)
            if not setting:
                return None
            settings.append(setting)
        return settings

    def _resolved(self, workload: StudyWorkload, family: Sequence[StudyWorkload]) -> list[Setting]:
        own = self._algorithms_on(workload)
        rivals = [each for each in self._named(workload) if each not in own]
        place_of = functools.partial(self._place, workload)
        settings = presets.resolve(workload, own, rivals, place_of)
        with at(f"{self.study.path.name}: {workload.key}"):
            setting_checks.check_comparable(workload, settings)
        for setting in settings if workload.cell else ():
            with at(place_of(setting.algorithm)):
                _check_cell(workload, family, setting)
        return settings

    def _warn_of_choices(self, workload: StudyWorkload, settings: Sequence[Setting]) -> None:
        with at(self._place(workload, settings[0].algorithm)):
            setup = trials.set_up(settings[0].ends[0], workload.options)
            is_text = setup.dataset.spec.input_kind == "tokens"
        for message in setting_checks.unequal_choices(self.study, workload, settings, is_text):
            warnings.warn(message, stacklevel=1)

    def _searcher(self, workload: StudyWorkload, setting: Setting) -> Searcher:
        place = self._place(workload, setting.algorithm)
        stored = self._stored.get((workload.name, setting.algorithm.name))
        about = self.study, self._directory, workload, _outline(workload), setting
        with at(place):
            return Searcher(*about, place, self._checker, stored)

    def _algorithms_on(self, workload: StudyWorkload) -> list[Algorithm]:
        is_for_all = not (workload.cell and workload.cell.is_baseline_only)
        return [a for a in self._named(workload) if is_for_all or a.name == self.study.baseline]

    def _named(self, workload: StudyWorkload) -> Iterator[Algorithm]:
        for algorithm in self.study.algorithms:
            with at(self._place(workload, algorithm)):
                named = setting_checks.with_named_optimizer(workload, algorithm)
            yield named

    def _place(self, workload: StudyWorkload, algorithm: Algorithm) -> str:
        return f"{self.study.path.name}: {algorithm.key} on {workload.key}"

    @contextlib.contextmanager
    def _noting_warnings(self) -> Iterator[None]:
        """Keeps the harness's warnings about the set-up for the report, and shows all once."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", module=r"benchharness\.")
            yield
        for text, warning in {str(warning.message): warning for warning in caught}.items():
            is_ours = Path(warning.filename).is_relative_to(Path(__file__).parents[2])
            if is_ours and warning.category is UserWarning:
                self._warnings.append(text)
            warnings.warn_explicit(text, warning.category, warning.filename, warning.lineno)


def _outline(workload: StudyWorkload) -> WorkloadPlan:
    return WorkloadPlan(
        name=workload.name,
        folder=folder_name(workload.name),
        target=workload.target,
        max_train_secs=workload.options.max_train_secs,
        variation=workload.variation,
        cell=workload.cell,
        searches=(),
    )


def _check_cell(workload: StudyWorkload, family: Sequence[StudyWorkload], setting: Setting) -> None:
    cell, setups = workload.cell, [trials.set_up(end, workload.options) for end in setting.ends]
    assert cell is not None
    for setup in setups:  # One trial may be too large, but not a whole scale.
        try:
            check_trial(setup)
            break
        except TooLargeError:
            if setup is setups[-1]:
                raise
    shortest = min(other.cell.budget or 0 for other in family if other.cell)
    if cell.budget and cell.budget > shortest:
        short = Rates(setups[0].config, shortest, setups[0].dataset.spec.train_size)
        rates = [short.sample(shortest), setups[0].rates.sample(cell.budget)]
        setting_checks.check_schedule_ends(rates)
