"""A stored trial, rebuilt from its own files for evaluation and curvature."""

import warnings
from pathlib import Path
from typing import Any

from benchharness.hyperparameters.config import Config, read_config
from benchharness.runtime import devices
from benchharness.storage.buckets import folders
from benchharness.storage.checkpoints import find_checkpoint
from benchharness.storage.trial import TrialDirectory
from benchharness.training.evaluation.evaluator import Evaluator
from benchharness.training.initial_state import restored_state
from benchharness.training.options import EVALUATION, read_options
from benchharness.training.setup import TrialSetup
from benchharness.training.steppers.protocol import stepper_for
from benchharness.training.workload.dataset_loading import load_dataset, location_of

_INHERITED = ("num_train_steps", "data_dir", *EVALUATION)


def load_setup(path: Path, **options: Any) -> TrialSetup:
    """`options` replace the trial's own for data and evaluation. Load its plugins first."""
    directory = TrialDirectory.containing(path)
    metadata = directory.read_metadata()
    inherited = {name: metadata["run_options"].get(name) for name in _INHERITED}
    merged = read_options(inherited | {k: v for k, v in options.items() if v is not None})
    config = _for_these_devices(read_config(directory.read_hparams()))
    dataset = load_dataset(config, location_of(merged, directory))
    if dataset.fingerprint != metadata["data_fingerprint"]:
        warnings.warn(f"{directory.path} was trained on other data than this.")
    return TrialSetup(config, dataset, merged)


def _for_these_devices(config: Config) -> Config:
    shards = config.training.param_shards
    divides = shards == "all" or devices.mesh().size % shards == 0
    return config if divides else config.with_training(param_shards="all")


def evaluate_checkpoint(path: Path, step: int | None = None, **options: Any) -> dict[str, float]:
    with folders.reading(path) as local:
        setup = load_setup(local, **options)
        checkpoint = find_checkpoint(local, step, setup.workload.layout)
    state, stepper = restored_state(setup, checkpoint), stepper_for(setup)
    stepper.start(state, checkpoint.arrays)
    metrics = Evaluator(setup)(stepper.before_evaluation(state) or state, stepper)
    return {"global_step": checkpoint.step, **metrics}
