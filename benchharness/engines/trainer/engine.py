"""Checks a study's trials with the trainer, gives each its identity, and runs it."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from benchharness.datasets.core.splits import checksum
from benchharness.engines.protocol import Engine, Preferences, Trial
from benchharness.engines.trainer import presets, setting_checks, workload_keys
from benchharness.engines.trainer.contender import Contender
from benchharness.engines.trainer.migrated import as_stored, check_inherited
from benchharness.engines.trainer.overrides import build, with_point
from benchharness.engines.trainer.running import run_trials
from benchharness.errors import InputError
from benchharness.hyperparameters.config import read_config
from benchharness.hyperparameters.values import to_plain
from benchharness.plan.entries import Algorithm, EngineSettings, Setting, Workload
from benchharness.plan.fields import at
from benchharness.plan.identity import DataSizes, Packing, TrialSpec
from benchharness.plan.manifest import Search, digest
from benchharness.plan.spaces import Hparams
from benchharness.runtime import devices, process_settings
from benchharness.runtime.compiler import key_of
from benchharness.runtime.monitor import Monitor, SpeedWarning
from benchharness.storage.checkpoints import find_checkpoint
from benchharness.storage.trial import TrialDirectory
from benchharness.training import initial_state
from benchharness.training.options import RunOptions
from benchharness.training.packs import widths
from benchharness.training.setup import TrialSetup
from benchharness.training.trial import former_faults, metadata, resuming
from benchharness.training.trial.checks import check_trial
from benchharness.training.trial.memory import TooLargeError
from benchharness.training.trial.reporter import Reporter
from benchharness.training.workload.dataset_loading import reusing_datasets

_REVISION = 1
_NUM_REPORTS = 100
_INCIDENTAL = {
    *("allow_code_change", "checkpoint_frequency_secs", "data_dir", "download", "plugin"),
    *("num_device_prefetches", "num_tf_data_map_parallel_calls", "num_tf_data_prefetches"),
    *("tensorboard", "tracker"),
    "external_checkpoint_path",  # The fingerprint has its weights.
}
"""Options that change neither what a trial computes nor what it reports."""


class TrainerEngine(Engine):
    keys = workload_keys.KEYS

    def __init__(self, workload: Workload, preferences: Preferences) -> None:
        own: RunOptions = workload.options
        options = dataclasses.replace(
            own,
            plugin=(),  # A trial records only the plugins that it uses.
            tracker=(*own.tracker, *preferences.trackers),  # type: ignore[arg-type]
            allow_code_change=own.allow_code_change or preferences.allow_code_change,
        )
        super().__init__(dataclasses.replace(workload, options=options), preferences)
        self._initialized: set[Any] = set()
        self._widths: dict[str, int] = {}

    @classmethod
    def read(cls, given: Mapping[str, Any], key: str, base: Path) -> EngineSettings:
        return workload_keys.read(given, key, base)

    @classmethod
    @contextlib.contextmanager
    def session(cls, monitor: Monitor, owns_process: bool) -> Iterator[None]:
        if owns_process:
            process_settings.tune()
            monitor.found_devices()
            devices.warn_of_unused_gpu()  # A cluster's worker has no monitor that would.
        with reusing_datasets():
            yield

    def settings(
        self, algorithms: Sequence[Algorithm], rivals: Sequence[Algorithm]
    ) -> list[Setting]:
        own, others = ([*map(self._named, group)] for group in (algorithms, rivals))
        contenders = presets.resolve(self.workload, own, others, self.place_of)
        with at(self.workload.key):
            setting_checks.check_comparable(self.workload, contenders)
        for contender in contenders if self.workload.cell else ():
            with at(self.place_of(contender.algorithm)):
                setting_checks.check_cell(contender)
        return [contender.setting for contender in contenders]

    def remarks(self, settings: Sequence[tuple[Algorithm, Setting]]) -> list[str]:
        contenders = [Contender(self.workload, a, s.fixed, s.space) for a, s in settings]
        with at(self.place_of(contenders[0].algorithm)):
            is_text = self._set_up(contenders[0].ends[0]).dataset.spec.input_kind == "tokens"
        return list(setting_checks.unequal_choices(self.workload, contenders, is_text))

    def data_sizes(self) -> DataSizes:
        return _sizes_of(presets.problem_of(self.workload, self.workload.hparams))

    def complete(self, fixed: Hparams, point: Hparams) -> Hparams:
        recipe = self.workload.hparam_file
        return build(recipe, with_point(recipe, fixed, point))

    def ignores(self, key: str, hparams: Hparams) -> bool:
        return key.startswith("lr_hparams.") and setting_checks.is_submission(hparams)

    def resolve(self, hparams: Hparams) -> TrialSpec:
        setup, packing = self._set_up(hparams), None
        with contextlib.suppress(TooLargeError):  # Such a trial fails alone, when it runs.
            check_trial(setup, is_begun=True)
            packing = self._packing(setup)
        code, sizes = metadata.plugin_hashes([], setup), _sizes_of(setup)
        parts = {
            "data": setup.dataset.fingerprint,
            "code": sorted([*code.sources.values(), *code.imports.values()]),
            "weights": _weights(setup, self._external_weights),
        }
        return TrialSpec(
            hparams=hparams,
            num_steps=setup.num_steps,
            examples_per_step=sizes.examples_per_step,
            tokens_per_example=sizes.tokens_per_example,
            num_params=sum(math.prod(tensor.shape) for tensor in setup.workload.roles.values()),
            options=_that_matter(to_plain(setup.options)),
            fingerprint={name: digest(part)[:12] for name, part in parts.items() if part},
            revision=_REVISION,
            packing=packing,
        )

    def check(self, algorithm: Algorithm, spec: TrialSpec, has_begun: bool) -> None:
        """It initializes the model and compiles its evaluation."""
        setup, target = self._set_up(spec.hparams), self.workload.target
        with contextlib.suppress(TooLargeError):
            check_trial(setup, has_begun)
            if setup.options.external_checkpoint_path:
                initial_state.external_state(setup, setup.options.external_checkpoint_path)
            elif (
                start := key_of((setup.workload, setup.config.initializer))
            ) not in self._initialized:
                initial_state.initialize(setup)
                self._initialized.add(start)
            reporter = Reporter(setup, Path())
            if not target.metric.startswith(reporter.callback_prefixes):
                target.check_is_among(reporter.columns)
            if self.preferences.pack not in (1, "auto") and (reason := self._why_alone(setup)):
                message = f"{algorithm.name} on {self.workload.name} is not packed"
                warnings.warn(f"{message}: {reason}.", SpeedWarning)

    def check_reuse(self, folder: Path, spec: TrialSpec, is_first: bool) -> None:
        """A study never opens a finished trial again, so the trainer cannot refuse it."""
        directory, setup = TrialDirectory(folder), self._set_up(spec.hparams)
        plugins, stored = metadata.plugin_hashes([], setup), directory.read_metadata()
        if "pack" in stored and self._is_timed:
            raise InputError(
                f"{folder} ran in a pack, so it has no times of its own to be tuned on. Use "
                "another directory, or a target that is not a timing."
            )
        try:
            anywhere = dataclasses.replace(setup.options, external_checkpoint_path=None)
            moved = dataclasses.replace(setup, options=anywhere)
            resuming.check_same_origin(folder, stored, moved, plugins)
            if is_first:  # It may read all the data, and a search's trials share their faults.
                former_faults.check_ran_without(folder, stored, setup)
            resuming.check_same_hparams(folder, directory.read_hparams(), setup.config)
        except InputError as error:
            raise InputError(str(error).replace(" or --worker_id", "")) from None

    def former_code(self, folder: Path, spec: TrialSpec) -> str:
        stored = TrialDirectory(folder).read_metadata()
        if not resuming.changed_code(
            stored, metadata.plugin_hashes([], self._set_up(spec.hparams))
        ):
            return ""
        return digest([stored[key] for key in ("plugins", "plugin_imports") if key in stored])[:12]

    def holds(self, folder: Path, spec: TrialSpec) -> bool:
        directory = TrialDirectory(folder)
        options = to_plain(RunOptions()) | directory.read_metadata()["run_options"]
        hparams = directory.read_hparams()
        try:
            config = read_config(spec.with_seed(hparams["rng_seed"]).hparams)
            resuming.check_same_hparams(folder, hparams, config)
        except (InputError, KeyError):
            return False
        origins = (
            options["external_checkpoint_path"],
            self.workload.options.external_checkpoint_path,
        )
        is_same_origin = len({origin and os.path.realpath(origin) for origin in origins}) == 1
        return is_same_origin and digest(_that_matter(options)) == digest(spec.options)

    def migrated(self, algorithm: Algorithm, search: Search, folders: list[Path]) -> Setting | None:
        check_inherited(self.workload, algorithm, folders)
        with contextlib.suppress(InputError):  # The stored hparams do not go with the file's.
            contender = as_stored(self.workload, self._named(algorithm), search, folders)
            return contender.setting if contender else None
        return None

    def run(self, trials: Sequence[Trial], monitor: Monitor) -> None:
        if planned := trials[0].spec.fingerprint.get("weights"):
            external = _hash_of(self.workload.options.external_checkpoint_path)
            if digest(_weights(self._set_up(trials[0].spec.hparams), external))[:12] != planned:
                raise InputError(
                    f"{self.workload.key}: its external_checkpoint_path or teacher_checkpoint now "
                    "holds other weights than when the sweep began. Put those back."
                )
        run_trials(trials, self._options_for(trials[0].spec.num_steps), monitor)

    def rehearse(self, trials: Sequence[Trial]) -> None:
        options = self._options_for(trials[0].spec.num_steps)
        quiet = dataclasses.replace(options, tracker=(), checkpoint_steps=(), eval_steps=())
        run_trials(trials, quiet, Monitor())

    def _named(self, algorithm: Algorithm) -> Algorithm:
        with at(self.place_of(algorithm)):
            return setting_checks.with_named_optimizer(self.workload, algorithm)

    def _set_up(self, hparams: Mapping[str, Any]) -> TrialSetup:
        setup = TrialSetup.for_training(read_config(hparams), self.workload.options)
        return dataclasses.replace(setup, options=self._options_for(setup.num_steps))

    def _options_for(self, num_steps: int) -> RunOptions:
        options = dataclasses.replace(self.workload.options, num_train_steps=num_steps)
        if options.eval_frequency or options.eval_steps:
            return options
        return dataclasses.replace(options, eval_frequency=max(num_steps // _NUM_REPORTS, 1))

    @functools.cached_property
    def _external_weights(self) -> str | None:
        return _hash_of(self.workload.options.external_checkpoint_path)

    @property
    def _is_timed(self) -> bool:
        target = self.workload.target
        return target.objective == "time" or target.metric in widths.TIMINGS

    def _why_alone(self, setup: TrialSetup) -> str | None:
        return "its target is a timing" if self._is_timed else widths.why_alone(setup)

    def _packing(self, setup: TrialSetup) -> Packing | None:
        if self.preferences.pack == 1 or self._why_alone(setup):
            return None
        program = digest([self.workload.name, widths.program_of(setup)])
        if program not in self._widths:
            self._widths[program] = widths.planned_width(setup, self.preferences.pack)
        return Packing(program, self._widths[program]) if self._widths[program] > 1 else None


def _sizes_of(setup: TrialSetup) -> DataSizes:
    data, examples = setup.dataset.spec, setup.config.training.examples_per_step
    tokens = data.input_shape[0] if data.input_kind == "tokens" else 0
    return DataSizes(examples, tokens, Fraction(data.train_size, examples))


def _that_matter(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in _INCIDENTAL}


def _hash_of(checkpoint: Path | None) -> str | None:
    if checkpoint is None:
        return None
    if not checkpoint.is_file():
        return checksum(dict(find_checkpoint(checkpoint).arrays))
    with checkpoint.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _weights(setup: TrialSetup, external: str | None) -> list[str]:
    teacher = setup.workload.teacher
    return [*filter(None, [external, teacher.fingerprint if teacher else None])]
