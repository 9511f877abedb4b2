"""Turns a study into its checked trials. Nothing here writes."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from benchharness.analysis.results.manifest import (
    FORMAT_VERSION,
    Manifest,
    Point,
    Search,
    Target,
    WorkloadPlan,
    digest,
    folder_name,
    is_study,
    read_manifest,
)
from benchharness.analysis.results.records import read_record
from benchharness.analysis.results.study_results import Run, check_has_target
from benchharness.errors import InputError
from benchharness.hyperparameters.building import read_recipe
from benchharness.hyperparameters.config import read_config
from benchharness.hyperparameters.merging import flatten
from benchharness.hyperparameters.values import to_plain
from benchharness.registry.plugins import load_plugins, source_files
from benchharness.runtime.compiler import key_of
from benchharness.storage.trial import TrialDirectory
from benchharness.studies.executors.jobs import Packing, Plan, PlannedTrial
from benchharness.studies.search import seeds
from benchharness.studies.search.overrides import build, is_integer, with_point
from benchharness.studies.search.presets import fixed_and_searched
from benchharness.studies.search.proposals import Proposer
from benchharness.studies.search.rounds import Rounds, stored_points
from benchharness.studies.search.setting_checks import (
    Setting,
    check_rivals,
    check_schedule_ends,
    check_setting,
)
from benchharness.studies.search.transfer import Transfer
from benchharness.studies.search.widening import covering
from benchharness.studies.spec.fields import at
from benchharness.studies.spec.spaces import Hparams
from benchharness.studies.spec.study_file import Algorithm, Study
from benchharness.studies.spec.workloads import StudyWorkload
from benchharness.training import initial_state
from benchharness.training.options import RunOptions
from benchharness.training.packs import widths
from benchharness.training.setup import TrialSetup
from benchharness.training.step.rates import Rates
from benchharness.training.trial import metadata, resuming
from benchharness.training.trial.checks import check_trial
from benchharness.training.trial.memory import TooLargeError
from benchharness.training.trial.reporter import Reporter

# Options that change neither what a trial computes nor what it reports.
_INCIDENTAL = {
    "allow_code_change",
    "checkpoint_frequency_secs",
    "data_dir",
    "download",
    "num_device_prefetches",
    "num_tf_data_map_parallel_calls",
    "num_tf_data_prefetches",
    "tensorboard",
    "tracker",
}
_NUM_REPORTS = 100


@dataclasses.dataclass(frozen=True)
class _Search:
    place: str
    """Where the study file defines it."""
    setting: Setting
    plan: Search
    repeats: Sequence[Rounds | Transfer]

    def advanced(self) -> Search:
        with at(self.place):
            for rounds in self.repeats:
                rounds.advance()
        tried = [point.hparams for rounds in self.repeats for point in rounds.points]
        return dataclasses.replace(
            self.plan,
            space={k: covering(d, [p[k] for p in tried]) for k, d in self.plan.space.items()},
            repeats=tuple(tuple(rounds.points) for rounds in self.repeats),
            open_repeats=tuple(i for i, rounds in enumerate(self.repeats) if rounds.is_open),
        )


class Planner:
    """Plans as far as the finished trials allow. Ask again after a round, for the next one."""

    def __init__(self, study: Study, directory: Path, allow_code_change: bool) -> None:
        with at(f"{study.path.name}: plugins"):
            load_plugins(study.plugins)
        self._code = tuple(source_files(study.plugins))
        self._study, self._directory, self._allow_code_change = study, directory, allow_code_change
        stored = read_manifest(directory).workloads if is_study(directory) else ()
        self._stored = {(w.name, s.algorithm): s.repeats for w in stored for s in w.searches}
        self._trials: dict[tuple[str, str], PlannedTrial] = {}
        self._packings: dict[Hashable, Packing | None] = {}
        self._searches: dict[str, list[_Search]] = {}
        self._initialized: set[Hashable] = set()

    def plan(self) -> Plan:
        study = self._study
        # A scale that takes its points from another is planned after it.
        order = sorted(study.workloads, key=lambda w: bool(w.cell and w.cell.tuned_at))
        planned = {workload.name: self._workload(workload) for workload in order}
        workloads = tuple(planned[workload.name] for workload in study.workloads)
        lengths = (len(points) for w in workloads for s in w.searches for points in s.repeats)
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            name=study.path.stem,
            tuning_seeds=seeds.tuning_seeds(study, max(study.num_trials, *lengths)),
            retest_seeds=seeds.retest_seeds(study),
            candidates=study.candidates,
            baseline=study.baseline,
            search=study.search,
            prune=study.prune,
            num_trials=study.num_trials,
            workloads=workloads,
        )
        keeps_all = study.keeps_all_checkpoints
        return Plan(self._directory, manifest, study.plugins, self._trials, keeps_all, self._code)

    def _workload(self, workload: StudyWorkload) -> WorkloadPlan:
        plan = WorkloadPlan(
            name=workload.name,
            folder=folder_name(workload.name),
            target=workload.target,
            max_train_secs=workload.options.max_train_secs,
            variation=workload.variation,
            cell=workload.cell,
            searches=(),
        )
        if workload.name not in self._searches:
            searches = []
            for algorithm in self._study.algorithms:
                if plan.is_baseline_only and algorithm.name != self._study.baseline:
                    continue
                with at(place := f"{self._study.path.name}: {algorithm.key} on {workload.key}"):
                    searches.append(_Search(place, *self._search(plan, workload, algorithm)))
            reads_tokens = functools.partial(_reads_tokens, workload.options)
            check_rivals(workload, [search.setting for search in searches], reads_tokens)
            self._searches[workload.name] = searches
        advanced = tuple(search.advanced() for search in self._searches[workload.name])
        return dataclasses.replace(plan, searches=advanced)

    def _search(
        self, plan: WorkloadPlan, workload: StudyWorkload, algorithm: Algorithm
    ) -> tuple[Setting, Search, Sequence[Rounds | Transfer]]:
        study, recipe, name = self._study, workload.hparam_file, algorithm.name
        options = dataclasses.replace(
            workload.options,
            plugin=(),  # Hash only the plugins that this trial uses.
            allow_code_change=self._allow_code_change or workload.options.allow_code_change,
        )
        fixed, space = fixed_and_searched(workload, algorithm, lambda built: _setup(built, options))
        # Checks the ends of each range too, which this budget may not draw.
        ends = [with_point(recipe, fixed, point) for point in space.extremes()]
        built = [build(recipe, given) for given in ends]
        setting = Setting(algorithm, space, ends[0], built[0])
        check_setting(study, workload, setting)
        if workload.cell:
            _check_cell(study, workload, name, built, options)
        integer_keys = frozenset(key for key in space.dimensions if is_integer(key, built[0]))
        search = Search(
            algorithm=name, folder=folder_name(name), space=space.dimensions, repeats=()
        )

        def path_of(repeat: int, index: int, point: Point) -> Path:
            seed = seeds.tuning_seed(study, repeat, index)
            return self._directory / plan.trial_folder(search, point, seed)

        def make_point(repeat: int, index: int, values: Hparams) -> Point:
            given = with_point(recipe, fixed, values)
            hparams = build(recipe, given)
            trial = _setup(hparams | {"rng_seed": seeds.tuning_seed(study, repeat, index)}, options)
            packing = None
            with contextlib.suppress(TooLargeError):  # Such a trial fails alone, when it runs.
                check_trial(trial)
                if not (repeat or (is_checked and space.dimensions)):
                    self._check_start_and_reports(trial, workload.target)
                    is_checked.append(True)
                packing = self._packing(workload, name, trial)
            point = Point(
                id=_identity(workload, given, hparams, trial.options),
                hparams=values,
                num_train_steps=trial.num_steps,
                examples_per_step=trial.config.training.examples_per_step,
            )
            _check_can_reuse(path_of(repeat, index, point), trial, workload.target)
            self._trials[workload.name, point.id] = PlannedTrial(hparams, trial.options, packing)
            return point

        def read_run(repeat: int, index: int, point: Point) -> Run:
            record = read_record(path_of(repeat, index, point))
            check_has_target(plan, record)
            seed = seeds.tuning_seed(study, repeat, index)
            return Run(plan, name, "tune", repeat, point, seed, record)

        def allows(values: Hparams) -> bool:
            if any(values[k] == 0 for k in integer_keys if space.dimensions[k].scaling == "log"):
                return False  # Rounding has left the range's scale.
            try:
                check_trial(_setup(build(recipe, with_point(recipe, fixed, values)), options))
            except InputError as error:
                return isinstance(error, TooLargeError)  # Points must not depend on the machine.
            return True

        is_checked: list[bool] = []
        if sources := self._sources(workload, name):
            transfers = [
                Transfer(
                    source,
                    functools.partial(make_point, repeat),
                    lambda values: build(recipe, with_point(recipe, fixed, values)),
                )
                for repeat, source in enumerate(sources)
            ]
            transfers[0].check()
            return setting, dataclasses.replace(search, space={}), transfers
        stored = dict(enumerate(self._stored.get((workload.name, name), ())))
        is_adaptive = study.search == "adaptive"
        repeats = [
            Rounds(
                Proposer(space, is_adaptive, study.seed, repeat, integer_keys, allows),
                study.num_trials,
                study.prune,
                functools.partial(make_point, repeat),
                functools.partial(read_run, repeat),
                stored_points(stored.get(repeat, ())),
            )
            for repeat in range(study.num_studies)
        ]
        return setting, search, repeats

    def _sources(self, workload: StudyWorkload, algorithm: str) -> list[Rounds]:
        """With `tune_at`, the repeats of the search whose selections this scale takes over."""
        if not (workload.cell and workload.cell.tuned_at):
            return []
        tuned = dataclasses.replace(workload.cell, scale=workload.cell.tuned_at)
        [search] = (s for s in self._searches[tuned.name] if s.plan.algorithm == algorithm)
        return [rounds for rounds in search.repeats if isinstance(rounds, Rounds)]

    def _packing(self, workload: StudyWorkload, name: str, setup: TrialSetup) -> Packing | None:
        if (wanted := self._study.pack) == 1:
            return None
        is_timed = _is_timed(workload.target)
        if reason := "its target is a timing" if is_timed else widths.why_alone(setup):
            if wanted != "auto" and (key := (workload.name, name)) not in self._packings:
                warnings.warn(f"{name} on {workload.name} is not packed: {reason}.", stacklevel=1)
                self._packings[key] = None
            return None
        program = key_of(setup.options), widths.program_key(setup)
        if program not in self._packings:
            width = widths.planned_width(setup, wanted)
            self._packings[program] = Packing(len(self._packings), width) if width > 1 else None
        return self._packings[program]

    def _check_start_and_reports(self, setup: TrialSetup, target: Target) -> None:
        """The costly checks, which initialize the model and compile its evaluation."""
        if setup.options.external_checkpoint_path:
            initial_state.external_state(setup, setup.options.external_checkpoint_path)
        elif (start := key_of((setup.workload, setup.config.initializer))) not in self._initialized:
            initial_state.initialize(setup)
            self._initialized.add(start)
        reporter = Reporter(setup, Path())
        if not target.metric.startswith(reporter.callback_prefixes):
            target.check_is_among(reporter.columns)


def _setup(hparams: Hparams, options: RunOptions) -> TrialSetup:
    setup = TrialSetup.for_training(read_config(hparams), options)
    if not (options.eval_frequency or options.eval_steps):
        frequency = max(setup.num_steps // _NUM_REPORTS, 1)
        options = dataclasses.replace(setup.options, eval_frequency=frequency)
        setup = dataclasses.replace(setup, options=options)
    return setup


def _reads_tokens(options: RunOptions, hparams: Hparams) -> bool:
    return _setup(hparams, options).dataset.spec.input_kind == "tokens"


def _check_cell(
    study: Study, workload: StudyWorkload, name: str, ends: list[Hparams], options: RunOptions
) -> None:
    """`ends` are the hparams at the ends of the search space."""
    cell, setups = workload.cell, [_setup(hparams, options) for hparams in ends]
    assert cell is not None
    for setup in setups:  # One trial may be too large, but not a whole scale.
        try:
            check_trial(setup)
            break
        except TooLargeError:
            if setup is setups[-1]:
                raise
    cells = (other.cell for other in study.workloads if other.cell)
    shortest = min(other.budget or 0 for other in cells if other.workload == cell.workload)
    if cell.budget and cell.budget > shortest:
        short = Rates(setups[0].config, shortest, setups[0].dataset.spec.train_size)
        check_schedule_ends(
            workload, name, [short.sample(shortest), setups[0].rates.sample(cell.budget)]
        )


def _is_timed(target: Target) -> bool:
    return target.objective == "time" or target.metric in widths.TIMINGS


def _check_can_reuse(path: Path, setup: TrialSetup, target: Target) -> None:
    """A study never opens a finished trial again, so the trainer cannot refuse it."""
    if (directory := TrialDirectory(path)).is_used():
        plugins, stored = metadata.plugin_hashes([], setup), directory.read_metadata()
        if "pack" in stored and _is_timed(target):
            raise InputError(
                f"{path} ran in a pack, so it has no times of its own to be tuned on. Use another "
                "directory, or a target that is not a timing."
            )
        try:
            resuming.check_same_origin(path, stored, setup, plugins)
            resuming.check_same_hparams(path, directory.read_hparams(), setup.config)
        except InputError as error:
            raise InputError(str(error).replace(" or --worker_id", "")) from None


def _identity(
    workload: StudyWorkload, given: Hparams, hparams: Hparams, options: RunOptions
) -> str:
    """Hashes only what the study sets, so that a release with more hparams finds old trials."""
    recipe = flatten(read_recipe(workload.hparam_file)) if workload.hparam_file else {}
    values, defaults = flatten(hparams), to_plain(RunOptions())
    chosen: dict[str, Any] = {
        key: values.get(key, value) for key, value in (recipe | given).items()
    }
    changed = {k: v for k, v in to_plain(options).items() if v != defaults[k]}
    return digest([chosen, {k: v for k, v in changed.items() if k not in _INCIDENTAL}])[:12]
