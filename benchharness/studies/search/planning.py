"""Turns a study into its checked trials. Nothing here writes."""

import contextlib
import dataclasses
import warnings
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from benchharness import legacy, registry
from benchharness.analysis.results.manifest import (
    FORMAT_VERSION,
    Manifest,
    Point,
    Search,
    Target,
    WorkloadPlan,
    digest,
    folder_name,
    stored_format,
)
from benchharness.bridges.algoperf.hparams import key_in_search_space
from benchharness.bridges.algoperf.loading import BRIDGE
from benchharness.errors import InputError
from benchharness.hyperparameters.building import build_hparams, read_recipe
from benchharness.hyperparameters.config import FLAT_TABLES, read_config, select
from benchharness.hyperparameters.merging import flatten
from benchharness.hyperparameters.values import to_plain
from benchharness.registry.plugins import load_plugins
from benchharness.runtime.compiler import key_of
from benchharness.storage.trial import TrialDirectory
from benchharness.studies.executors.jobs import Plan
from benchharness.studies.search.overrides import join
from benchharness.studies.spec.default_spaces import default_space
from benchharness.studies.spec.fields import at
from benchharness.studies.spec.spaces import Hparams, Space
from benchharness.studies.spec.study_file import Algorithm, Study, StudyWorkload
from benchharness.training import initial_state
from benchharness.training.options import RunOptions
from benchharness.training.setup import TrialSetup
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
}
_FIRST_RETEST_SEED = 2**30
_NUM_REPORTS = 100
_DECAY = "opt_hparams.weight_decay"


def plan_study(study: Study, directory: Path, allow_code_change: bool) -> Plan:
    with at(f"{study.path.name}: plugins"):
        load_plugins(study.plugins)
    planner = _Planner(study, directory, allow_code_change)
    is_format_1 = stored_format(directory) == 1
    with legacy.reading(is_format_1):
        workloads = tuple(map(planner.workload, study.workloads))
    manifest = Manifest(
        format_version=1 if is_format_1 else FORMAT_VERSION,
        name=study.path.stem,
        tuning_seeds=planner.tuning_seeds,
        retest_seeds=_seeds(study, "retest", study.num_seeds),
        candidates=study.candidates,
        workloads=workloads,
    )
    return Plan(directory, manifest, study.plugins, planner.trials)


class _Planner:
    def __init__(self, study: Study, directory: Path, allow_code_change: bool) -> None:
        self._study, self._directory, self._allow_code_change = study, directory, allow_code_change
        self.tuning_seeds = _seeds(study, "tune", study.num_trials)
        self.trials: dict[tuple[str, str], tuple[Hparams, RunOptions]] = {}
        self._initialized: set[Hashable] = set()

    def workload(self, workload: StudyWorkload) -> WorkloadPlan:
        plan = WorkloadPlan(
            name=workload.name,
            folder=folder_name(workload.name),
            target=workload.target,
            max_train_secs=workload.options.max_train_secs,
            variation=workload.variation,
            searches=(),
        )
        searches = []
        for algorithm in self._study.algorithms:
            with at(f"{self._study.path.name}: {algorithm.key} on {workload.key}"):
                searches.append(self._search(plan, workload, algorithm))
        return dataclasses.replace(plan, searches=tuple(searches))

    def _search(self, plan: WorkloadPlan, workload: StudyWorkload, algorithm: Algorithm) -> Search:
        study, (fixed, space) = self._study, _fixed_and_searched(workload, algorithm)
        # Checks the ends of each range too, which this budget may not draw.
        ends = [join(workload.hparam_file, fixed, point) for point in space.extremes()]
        built = [_build(workload, given) for given in ends]
        _warn_if_not_inherited(workload, algorithm, ends[0], built[0])
        if "optimizer" not in {*algorithm.hparams, *space.keys}:
            _check_name(algorithm, built[0]["optimizer"])
        is_chosen = "l2_decay_factor" in {*fixed, *space.keys}
        has_default_rival = any(rival.space is None for rival in study.algorithms)
        if has_default_rival and not is_chosen and (factor := built[0]["l2_decay_factor"]):
            warnings.warn(
                f"on {workload.key}, {algorithm.key} inherits an l2_decay_factor of {factor}, "
                "which `search_space: default` turns off for others. Set it for the workload, or "
                "for this algorithm.",
                stacklevel=1,
            )
        integer_keys = {key for key, value in flatten(built[0]).items() if type(value) is int}
        if len(space.listed) > study.num_trials:
            warnings.warn(
                f"{algorithm.key}.search_space lists {len(space.listed)} points, and only the "
                f"first {study.num_trials} (num_trials) are tried.",
                stacklevel=1,
            )
        name, dimensions = algorithm.name, space.dimensions
        search = Search(algorithm=name, folder=folder_name(name), space=dimensions, repeats=())
        options = dataclasses.replace(
            workload.options,
            plugin=(),  # Hash only the plugins that this trial uses.
            allow_code_change=self._allow_code_change or workload.options.allow_code_change,
        )
        repeats: list[tuple[Point, ...]] = []
        is_checked = False
        for repeat, seeds in enumerate(self.tuning_seeds):
            points: list[Point] = []
            drawn = space.points(study.num_trials, study.seed, repeat, integer_keys)
            for values, seed in zip(drawn, seeds, strict=False):
                given = join(workload.hparam_file, fixed, values)
                hparams = _build(workload, given)
                trial = _setup(hparams | {"rng_seed": seed}, options)
                with contextlib.suppress(TooLargeError):  # Such a trial fails alone, when it runs.
                    check_trial(trial)
                    if not (repeats or (is_checked and space.dimensions)):
                        self._check_start_and_reports(trial, workload.target)
                        is_checked = True
                point = Point(
                    id=_identity(workload, given, hparams, trial.options),
                    hparams=values,
                    num_train_steps=trial.num_steps,
                    examples_per_step=trial.config.training.examples_per_step,
                )
                _check_can_reuse(self._directory / plan.trial_folder(search, point, seed), trial)
                self.trials[workload.name, point.id] = hparams, trial.options
                points.append(point)
            repeats.append(tuple(points))
        return dataclasses.replace(search, repeats=tuple(repeats))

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
    config = dataclasses.replace(read_config(hparams), is_format_1=legacy.is_active())
    setup = TrialSetup.for_training(config, options)
    if not (options.eval_frequency or options.eval_steps):
        frequency = max(setup.num_steps // _NUM_REPORTS, 1)
        options = dataclasses.replace(setup.options, eval_frequency=frequency)
        setup = dataclasses.replace(setup, options=options)
    return setup


def _check_can_reuse(path: Path, setup: TrialSetup) -> None:
    """A study never opens a finished trial again, so the trainer cannot refuse it."""
    if (directory := TrialDirectory(path)).is_used():
        plugins = metadata.plugin_hashes([], setup)
        try:
            resuming.check_same_origin(path, directory.read_metadata(), setup, plugins)
            resuming.check_same_hparams(path, directory.read_hparams(), setup.config)
        except InputError as error:
            raise InputError(str(error).replace(" or --worker_id", "")) from None


def _fixed_and_searched(workload: StudyWorkload, algorithm: Algorithm) -> tuple[Hparams, Space]:
    fixed, space = join(workload.hparam_file, workload.hparams, algorithm.hparams), algorithm.space
    varied = {workload.variation.key} if workload.variation else set()
    if space is None:
        names = {key: fixed[key] for key in (*FLAT_TABLES, "optimizer") if key in fixed}
        optimizer = _build(workload, names)["optimizer"]
        fixed, space = default_space(optimizer, fixed, {*algorithm.hparams, *varied})
    elif "optimizer" in fixed and _is_submission(fixed["optimizer"]):
        space = space.renamed(key_in_search_space)
    if clash := varied & {*algorithm.hparams, *space.keys}:
        raise InputError(f"the algorithm sets {clash.pop()}, which is under vary.")
    return fixed, space


def _warn_if_not_inherited(
    workload: StudyWorkload, algorithm: Algorithm, given: Hparams, built: Hparams
) -> None:
    """An algorithm must not silently lose the weight decay that its rivals have, or a `vary`."""
    if legacy.is_active():
        return
    recipe = flatten(read_recipe(workload.hparam_file)) if workload.hparam_file else {}
    is_regularized = flatten(built).get(_DECAY) or given.get("l2_decay_factor")
    wanted = {_DECAY} if (recipe | workload.hparams).get(_DECAY) and not is_regularized else set()
    if workload.variation:
        wanted |= {workload.variation.key} & workload.hparams.keys()
    for key in sorted(wanted - given.keys()):
        warnings.warn(
            f"{algorithm.key} runs without the {key} of {workload.key}, since it has another "
            "optimizer or schedule. Set or search its own, to keep the comparison fair.",
            stacklevel=1,
        )


def _is_submission(optimizer: Any) -> bool:
    return select(registry.optimizers, optimizer, "optimizer").bridge == BRIDGE


def _check_name(algorithm: Algorithm, optimizer: str) -> None:
    """Keeps the report from giving one optimizer's results under another's name."""
    name = algorithm.name.split(" + ")[0].lower()
    if name != optimizer and name in registry.optimizers.names():
        raise InputError(
            f"a name chooses no optimizer, so this would run {optimizer}. Add hparam_overrides: "
            f"{{optimizer: {name}}}."
        )


def _build(workload: StudyWorkload, given: Hparams) -> Hparams:
    return build_hparams(hparam_file=workload.hparam_file, hparam_overrides=given).to_dict()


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


def _seeds(study: Study, phase: str, count: int) -> tuple[tuple[int, ...], ...]:
    """For each repeat. The two phases draw from disjoint ranges."""
    lowest = _FIRST_RETEST_SEED if phase == "retest" else 0
    starts = (int(digest([study.seed, phase, r]), 16) % 2**29 for r in range(study.num_studies))
    return tuple(tuple(range(lowest + start, lowest + start + count)) for start in starts)
