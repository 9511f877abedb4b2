"""Turns a study into its checked trials. Nothing here writes."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from benchharness.engines.protocol import Engine
from benchharness.plan.entries import Algorithm, Setting, Workload
from benchharness.plan.fields import at
from benchharness.plan.manifest import Manifest, digest
from benchharness.studies.executors.host import Host, is_own
from benchharness.studies.executors.jobs import EngineRequest, Plan
from benchharness.studies.executors.protocol import Executor
from benchharness.studies.search import seeds
from benchharness.studies.search.growth import grow
from benchharness.studies.search.searching import Searcher, outline_of
from benchharness.studies.search.stored import stored_searches
from benchharness.studies.spec.study_file import Study


@dataclasses.dataclass(frozen=True)
class _EngineOn:
    """Stands for an engine, whose methods it calls where the trials run."""

    executor: Executor
    request: EngineRequest

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self.executor.call, Host.ask, self.request, method)


class Planner:
    """Plans as far as the finished trials allow. Ask again after a result, for what follows.

    A family is a workload of the file with all its scales, budgets and varied values. Its searches
    are compared with each other, so they are all kept as stored or all resolved anew, and all get
    the same number of trials.
    """

    def __init__(
        self, study: Study, directory: Path, before: Manifest | None, executor: Executor
    ) -> None:
        self._study, self._directory, self._before = study, directory, before
        with at(f"{study.path.name}: plugins"):
            self._code = executor.call(Host.load, study.plugins)
        self._code_hash = digest([file.content.hex() for file in self._code])[:12]
        self._stored = stored_searches(directory, before)
        self._requests = {
            workload.name: EngineRequest(workload, study.preferences, study.plugins)
            for workload in study.workloads
        }
        self._engines = {
            name: cast(Engine, _EngineOn(executor, own)) for name, own in self._requests.items()
        }
        self._searchers: dict[str, list[Searcher]] = {}
        self._families: dict[str, list[Workload]] = {}
        for workload in study.workloads:
            self._families.setdefault(workload.family, []).append(workload)
        self._warnings: list[str] = []
        with self._noting_warnings():
            for family in self._families.values():
                self._begin(family)

    def plan(self) -> Plan:
        study, planned = self._study, {}
        for family in self._families.values():
            tuned = [each.rounds for each in self._searchers_of(family) if each.rounds]
            may_grow, budget = grow(tuned, study.max_trials), tuned[0][0].budget
            for workload in family:
                planned[workload.name] = dataclasses.replace(
                    outline_of(workload),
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
        specs = {
            (name, searcher.algorithm.name): searcher.specs
            for name, searchers in self._searchers.items()
            for searcher in searchers
        }
        keeps_all = study.keeps_all_checkpoints
        return Plan(self._directory, manifest, self._requests, specs, keeps_all, self._code)

    def _begin(self, family: Sequence[Workload]) -> None:
        stored = [self._stored_settings(workload) for workload in family]
        is_kept = None not in stored
        for workload, kept in zip(family, stored, strict=True):
            self._searchers[workload.name] = self._searchers_on(workload, kept if is_kept else None)
        searchers, budget = self._searchers_of(family), self._study.num_trials
        goes_on = is_kept and all(map(self._has_stored_course, searchers))
        if goes_on and searchers[0].stored:
            reached = searchers[0].stored.workload.num_trials or 0
            budget = max(budget, min(reached, self._study.max_trials or 0))
        for searcher in searchers:
            if not searcher.plan.tuned_at:
                earlier = searcher.stored.search.repeats if goes_on and searcher.stored else ()
                searcher.begin(budget, earlier)
        for searcher in searchers:
            if (cell := searcher.plan.cell) and cell.tuned_at:
                sources = self._searchers[dataclasses.replace(cell, scale=cell.tuned_at).name]
                searcher.take_over(next(s for s in sources if s.algorithm is searcher.algorithm))

    def _searchers_on(self, workload: Workload, kept: list[Setting] | None) -> list[Searcher]:
        study, engine = self._study, self._engines[workload.name]
        own = self._algorithms_on(workload)
        with at(study.path.name):
            settings = kept or engine.settings(own, [a for a in study.algorithms if a not in own])
            pairs = list(zip(own, settings, strict=True))
            remarks = engine.remarks(pairs)
        most = study.max_trials or study.num_trials
        for algorithm, setting in () if study.prune else pairs:
            if (count := len(setting.space.listed)) > most:
                remarks.append(f"{algorithm.key} lists {count} points, and only {most} are tried.")
        for remark in remarks:
            warnings.warn(remark)
        about = study, self._directory, self._code_hash, engine, workload
        return [Searcher(*about, a, s, self._stored.get((workload.name, a.name))) for a, s in pairs]

    def _has_stored_course(self, searcher: Searcher) -> bool:
        """Whether its stored points were chosen for the same question, and in the same way."""
        before, study = self._before, self._study
        assert before and searcher.stored
        return (
            (before.search, before.prune) == (study.search, study.prune)
            and before.tuning_seeds[0][0] == seeds.tuning_seed(study, 0, 0)
            and searcher.stored.workload.tuned_at == searcher.plan.tuned_at
            and dataclasses.replace(searcher.stored.workload.target, margin=None)
            == dataclasses.replace(searcher.plan.target, margin=None)
        )

    def _stored_settings(self, workload: Workload) -> list[Setting] | None:
        """None unless every search on it is stored, and still as the file asks."""
        settings = []
        for algorithm in self._algorithms_on(workload):
            stored = self._stored.get((workload.name, algorithm.name))
            with at(f"{self._study.path.name}: {algorithm.key} on {workload.key}"):
                about = self._engines[workload.name], workload, algorithm, self._code_hash
                setting = stored and stored.setting(*about)
            if not setting:
                return None
            settings.append(setting)
        return settings

    def _searchers_of(self, family: Sequence[Workload]) -> list[Searcher]:
        return [searcher for workload in family for searcher in self._searchers[workload.name]]

    def _algorithms_on(self, workload: Workload) -> list[Algorithm]:
        is_for_all = not (workload.cell and workload.cell.is_baseline_only)
        return [a for a in self._study.algorithms if is_for_all or a.name == self._study.baseline]

    @contextlib.contextmanager
    def _noting_warnings(self) -> Iterator[None]:
        """Keeps the harness's warnings about the set-up for the report, and shows all once."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", module=r"benchharness\.")
            yield
        for text, warning in {str(warning.message): warning for warning in caught}.items():
            if is_own(warning) and warning.category is UserWarning:
                self._warnings.append(text)
            warnings.warn_explicit(text, warning.category, warning.filename, warning.lineno)
