"""Turns a study into its checked trials. Nothing here writes."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from benchharness.engines.protocol import Engine
from benchharness.plan.entries import Algorithm, Setting, Workload
from benchharness.plan.fields import at
from benchharness.plan.manifest import Manifest, Origin, WorkloadPlan, digest
from benchharness.results.records import RecordCache
from benchharness.results.study_results import load_results
from benchharness.studies.executors.host import Host, is_own
from benchharness.studies.executors.jobs import EngineRequest, Plan
from benchharness.studies.executors.protocol import Executor
from benchharness.studies.planning import ablations, seeds
from benchharness.studies.planning.bracketing import Bracketing
from benchharness.studies.planning.family import Family
from benchharness.studies.planning.precision import repeats_needed
from benchharness.studies.planning.retests import check_are_of_use
from benchharness.studies.planning.searching import Searcher
from benchharness.studies.planning.stored import stored_searches
from benchharness.studies.spec.scaling import nearest_shared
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

    The searches of a family are all kept as stored, or all resolved anew.
    """

    def __init__(
        self, study: Study, directory: Path, before: Manifest | None, executor: Executor
    ) -> None:
        self._study, self._directory, self._before = study, directory, before
        with at(f"{study.path.name}: plugins"):
            self._code = executor.call(Host.load, study.plugins)
        self._code_hash = digest([file.content.hex() for file in self._code])[:12]
        self._stored, self._read = stored_searches(directory, before), RecordCache()
        self._requests = {
            workload.name: EngineRequest(workload, study.preferences, study.plugins)
            for workload in (*study.workloads, *study.reserve)
        }
        self._engines = {
            name: cast(Engine, _EngineOn(executor, own)) for name, own in self._requests.items()
        }
        self._num_repeats: int | None = None if study.precision else study.num_studies
        """None until the first repeats have told."""
        self._warnings: list[str] = []
        with self._noting_warnings():
            names = dict.fromkeys(workload.family for workload in study.workloads)
            self._families = {name: self._begin(name) for name in names}
            with at(study.path.name):
                check_are_of_use(study, [r for f in self._families.values() for r in f.retests])
            self._manifest()  # It checks the first trials.

    def plan(self) -> Plan:
        while True:
            manifest = self._manifest()
            has_added, awaits_retests = self._follow_retests(manifest)
            if not has_added:
                break
        searchers = [each for family in self._families.values() for each in family.searchers]
        return Plan(
            self._directory,
            manifest,
            self._requests,
            {(each.plan.name, each.algorithm.name): each.specs for each in searchers},
            self._study.keeps_all_checkpoints,
            self._code,
            awaits_retests,
            self._read,
        )

    def _manifest(self) -> Manifest:
        study, count = self._study, self._num_repeats or self._study.num_studies
        planned: dict[str, WorkloadPlan] = {}
        for family in self._families.values():
            planned |= family.plan(count)
        order = [workload.name for workload in (*study.workloads, *study.reserve)]
        workloads = tuple(planned[name] for name in order if name in planned)
        lengths = (len(points) for w in workloads for s in w.with_tuning for points in s.repeats)
        return Manifest(
            name=study.path.stem,
            tuning_seeds=seeds.tuning_seeds(study, count, max(study.num_trials, *lengths)),
            retest_seeds=seeds.retest_seeds(study, count),
            candidates=study.candidates,
            baseline=study.baseline,
            search=study.search,
            selection=study.selection,
            prune=study.prune,
            precision=study.precision,
            first_repeats=study.num_studies if study.precision else None,
            num_trials=study.num_trials,
            max_trials=study.max_trials,
            setup_warnings=tuple(self._warnings),
            confirmations=study.confirmations,
            redraws=study.redraws,
            settings=study.settings,
            workloads=workloads,
        )

    def _follow_retests(self, manifest: Manifest) -> tuple[bool, bool]:
        """Adds the budgets and repeats that they ask for. Whether it did, and yet may."""
        study = self._study
        if not study.reserve and self._num_repeats:
            return False, False
        results = load_results(self._directory, manifest, self._read)
        stages = sorted({study.num_studies, len(manifest.retest_seeds)})
        bracketing = Bracketing(results, [w.cell for w in study.reserve if w.cell], stages)
        new = bracketing.wanted - {workload.name for workload in manifest.workloads}
        for workload in (workload for workload in study.reserve if workload.name in new):
            self._add_for_baseline(workload)
        if new or bracketing.is_waiting or self._num_repeats:
            return bool(new), bracketing.is_waiting
        if any(entry.why_unfinished for each in results.workloads for entry in each.entries):
            return False, True
        assert study.precision
        self._num_repeats = repeats_needed(results, study.precision)
        return True, False

    def _begin(self, name: str) -> Family:
        workloads = [workload for workload in self._study.workloads if workload.family == name]
        stored = [self._stored_settings(workload) for workload in workloads]
        is_kept = None not in stored
        cells = [
            self._searchers_on(workload, kept if is_kept else None)
            for workload, kept in zip(workloads, stored, strict=True)
        ]
        if not is_kept:
            self._check_reserve(name)
        goes_on = is_kept and all(self._has_stored_course(each) for own in cells for each in own)
        for own in cells:
            parents = [] if own[0].plan.is_baseline_only else list(own)
            own += [
                self._ablation(parent, name, is_kept)
                for parent in parents
                for name in parent.algorithm.ablations
            ]
        return Family(self._study, cells, goes_on)

    def _ablation(self, parent: Searcher, name: str, is_kept: bool) -> Searcher:
        workload, variant = parent.workload, ablations.variant_of(parent, name)
        stored = self._stored.get((workload.name, variant.name)) if is_kept else None
        setting = stored and stored.setting(parent.engine, workload, variant, self._code_hash)
        if not setting:
            with at(self._study.path.name):
                stored, setting = None, ablations.setting_of(parent, name, self._study.algorithms)
        origin = Origin(kind="ablation", algorithm=parent.algorithm.name, label=name)
        return dataclasses.replace(
            parent, algorithm=variant, setting=setting, stored=stored, origin=origin
        )

    def _check_reserve(self, family: str) -> None:
        """A longer run shows whether the schedule scales with the budget, before any trial runs."""
        longer = (w for w in self._study.reserve if w.family == family and _is_longer(w))
        if workload := next(itertools.islice(longer, 1, None), None):
            own = self._algorithms_on(workload)
            with at(self._study.path.name):
                others = [each for each in self._study.algorithms if each not in own]
                self._engines[workload.name].settings(own, others)

    def _add_for_baseline(self, workload: Workload) -> None:
        """It has the setting of the nearest budget that all the algorithms have."""
        cell, family = workload.cell, self._families[workload.family]
        assert cell
        shared = [each.cell for each in self._study.workloads if each.cell]
        name = nearest_shared(cell, [each for each in shared if each.workload == cell.workload])
        nearest = next(s for s in family.cells[name] if s.algorithm.name == self._study.baseline)
        family.add([self._searcher(workload, nearest.algorithm, nearest.setting)])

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
        return [self._searcher(workload, *pair) for pair in pairs]

    def _searcher(self, workload: Workload, algorithm: Algorithm, setting: Setting) -> Searcher:
        about = self._study, self._directory, self._code_hash, self._read
        stored = self._stored.get((workload.name, algorithm.name))
        return Searcher(*about, self._engines[workload.name], workload, algorithm, setting, stored)

    def _has_stored_course(self, searcher: Searcher) -> bool:
        """Whether its stored points were chosen for the same question, and in the same way."""
        before, study = self._before, self._study
        assert before and searcher.stored
        return (
            (before.search, before.prune) == (study.search, study.prune)
            and before.selection == study.selection
            and searcher.stored.workload.starts_from == searcher.plan.starts_from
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


def _is_longer(workload: Workload) -> bool:
    cell = workload.cell
    return bool(cell and not cell.is_pilot and (cell.budget or 0) > workload.shortest_budget)
