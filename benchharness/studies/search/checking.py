"""Finds what would make a trial fail at its start, without compiling its step."""

import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np

from benchharness.analysis.results.manifest import Target
from benchharness.datasets.core.dataset import Location
from benchharness.errors import InputError
from benchharness.hyperparameters.config import Config
from benchharness.runtime import compiler, devices
from benchharness.storage.trial import TrialDirectory
from benchharness.training.evaluation.evaluator import Evaluator
from benchharness.training.options import RunOptions
from benchharness.training.step.rates import Rates
from benchharness.training.step.update import train_step
from benchharness.training.trial import metadata, resuming
from benchharness.training.trial.callbacks import Callbacks, choose_callbacks
from benchharness.training.trial.initial_state import StateBuilder, initialize
from benchharness.training.trial.running import report_columns
from benchharness.training.trial.stopping import Stopping
from benchharness.training.trial.timetable import Timetable, num_train_steps
from benchharness.training.workload.description import Workload, load_dataset

_NUM_REPORTS = 100


class CheckedTrial:
    """Building one checks the data, the model, the schedule and the step, by tracing alone."""

    def __init__(self, config: Config, options: RunOptions) -> None:
        devices.check_batch_size(config.training.batch_size)
        dataset = load_dataset(config, Location(options.data_dir, options.download))
        self.num_steps = num_train_steps(options, config.training, dataset.spec.train_size)
        frequency = None if options.eval_steps else max(self.num_steps // _NUM_REPORTS, 1)
        self.options = dataclasses.replace(
            options,
            num_train_steps=self.num_steps,
            eval_frequency=options.eval_frequency or frequency,
        )
        Timetable(self.num_steps, self.options)
        rate = Rates(config, self.num_steps, dataset.spec.train_size).typical()
        self._workload = Workload(config, dataset)
        self._builder = StateBuilder(self._workload, options.training_metrics_config, rate)
        self._callbacks = choose_callbacks(options.callback_configs)
        if self.num_steps:
            self._workload.shared(("traced step", self._workload.optimizer_key), self._trace_step)

    def check_start_and_reports(self, target: Target) -> None:
        """The dearer checks, which initialize the model and compile its evaluation."""
        workload, options = self._workload, self.options
        if options.external_checkpoint_path:
            self._builder.external(options.external_checkpoint_path)
        else:
            initializer = compiler.identity(workload.config.initializer)
            workload.shared(("initializes", initializer), lambda: bool(initialize(workload)))
        columns = report_columns(Evaluator(workload, options), self._builder.template)
        prefixes = Callbacks(self._callbacks, workload, options, Path()).prefixes
        Stopping(options).check_target(columns, prefixes)
        if not target.metric.startswith(prefixes):
            target.check_is_among(columns)

    def check_can_reuse(self, path: Path, seed: int) -> None:
        """A finished trial is never opened again, so the trainer cannot refuse it."""
        directory, config = TrialDirectory(path), self._workload.config
        if directory.is_used():
            plugins = metadata.plugin_hashes([], [*config.choices, *self._callbacks.values()])
            fingerprint, stored = self._workload.dataset.fingerprint, directory.read_metadata()
            try:
                resuming.check_same_origin(path, stored, fingerprint, plugins, self.options)
                hparams = directory.read_hparams()
                resuming.check_same_hparams(path, hparams, config.with_seed(seed))
            except InputError as error:
                raise InputError(str(error).replace(" or --worker_id", "")) from None

    def _trace_step(self) -> None:
        workload, training = self._workload, self._workload.config.training
        leading = training.batches_per_step, training.batch_size
        stored = jax.tree.map(
            lambda rows: jax.ShapeDtypeStruct((*leading, *rows.shape[1:]), rows.dtype),
            compiler.abstract(workload.read_training_batch(0, slice(1))),
        )
        step = functools.partial(train_step, workload, self.options.training_metrics_config)
        arguments = stored, np.float32(1), workload.seed, workload.floats
        try:
            with jax.set_mesh(devices.mesh()):
                jax.eval_shape(step, self._builder.template, *arguments)
        except jax.errors.ConcretizationTypeError as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"a component uses a traced value as a number: {cause}") from error
