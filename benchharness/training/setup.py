"""A trial's hparams, data and run options, and all that follows from them alone."""

import dataclasses
import functools
import math
from fractions import Fraction

import numpy as np

from benchharness.datasets.core.dataset import Dataset
from benchharness.errors import InputError
from benchharness.hyperparameters.config import Config
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.runtime import devices
from benchharness.runtime.layout import Layout
from benchharness.storage.trial import TrialDirectory
from benchharness.training.options import RunOptions
from benchharness.training.step.rates import Rates
from benchharness.training.step.update import StepSpec
from benchharness.training.workload import traced_hparams
from benchharness.training.workload.dataset_loading import load_dataset, location_of
from benchharness.training.workload.description import Workload

_DEFAULT_STEPS = 1000


@dataclasses.dataclass(frozen=True)
class TrialSetup:
    """`workload` and `step_spec` are compiled in; `seed`, `floats` and `rates` are arguments."""

    config: Config
    dataset: Dataset
    options: RunOptions

    @classmethod
    def for_training(
        cls, config: Config, options: RunOptions, stored: TrialDirectory | None = None
    ) -> "TrialSetup":
        """Loads the data, and fills in `options.num_train_steps`."""
        devices.check_batch_size(config.training.batch_size)
        check_layout(config)
        dataset = load_dataset(config, location_of(options, stored))
        steps = num_train_steps(options, config.training, dataset.spec.train_size)
        return cls(config, dataset, dataclasses.replace(options, num_train_steps=steps))

    @property
    def num_steps(self) -> int:
        return self.options.num_train_steps or 0

    @property
    def seed(self) -> np.uint32:
        return np.uint32(self.config.training.rng_seed)

    @functools.cached_property
    def floats(self) -> traced_hparams.Floats:
        return traced_hparams.floats_of_run(self.config, self.num_steps)

    @functools.cached_property
    def rates(self) -> Rates:
        return Rates(self.config, self.num_steps, self.dataset.spec.train_size)

    @functools.cached_property
    def workload(self) -> Workload:
        return Workload.of(self.config, self.dataset)

    @functools.cached_property
    def step_spec(self) -> StepSpec:
        optimizer = traced_hparams.static_optimizer(self.config)
        return StepSpec(self.workload, optimizer, self.options.training_metrics_config)


def check_layout(config: Config) -> None:
    bridge = config.optimizer.component.bridge
    if Layout.of(config.training.param_shards).shards > 1 and bridge:
        raise InputError(
            f"{config.optimizer.name} is written for {bridge} and places its own state, so it "
            "cannot be sharded. Set param_shards to 1, or write the optimizer for optax."
        )


def num_train_steps(options: RunOptions, training: TrainingHparams, train_size: int) -> int:
    if options.num_train_steps is not None:
        return options.num_train_steps
    if training.num_epochs is None:
        return _DEFAULT_STEPS
    steps = math.floor(Fraction(str(training.num_epochs)) * train_size / training.examples_per_step)
    if steps >= 2**31:
        raise InputError(
            f"num_epochs {training.num_epochs:g} makes {steps:,} steps, and a trial has fewer than "
            "2^31. Use fewer epochs."
        )
    return max(steps, 1)
