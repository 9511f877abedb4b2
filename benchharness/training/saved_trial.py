"""A stored trial, rebuilt from its own files to be looked at rather than trained."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from benchharness.datasets.core.dataset import Location
from benchharness.hyperparameters.config import read_config
from benchharness.storage.checkpoints import Checkpoint, find_checkpoint
from benchharness.storage.trial import TrialDirectory
from benchharness.training.evaluation.evaluator import Evaluator
from benchharness.training.options import RunOptions, TrainingMetrics, read_options
from benchharness.training.step.state import TrainState
from benchharness.training.trial.initial_state import StateBuilder
from benchharness.training.workload.description import Workload, load_dataset

_INHERITED = (
    "num_train_steps",
    "data_dir",
    "eval_batch_size",
    "eval_num_batches",
    "eval_train_num_batches",
)


@dataclasses.dataclass(frozen=True)
class SavedTrial:
    directory: TrialDirectory
    workload: Workload
    options: RunOptions

    @classmethod
    def open(cls, path: Path, **options: Any) -> "SavedTrial":
        """`options` replace the trial's own for data and evaluation. Load its plugins first."""
        directory = TrialDirectory.containing(path)
        metadata = directory.read_metadata()
        inherited = {name: metadata["run_options"][name] for name in _INHERITED}
        merged = read_options(inherited | {k: v for k, v in options.items() if v is not None})
        config = read_config(directory.read_hparams())
        dataset = load_dataset(config, Location(merged.data_dir, merged.download))
        if dataset.fingerprint != metadata["data_fingerprint"]:
            warnings.warn(f"{directory.path} was trained on other data than this.", stacklevel=1)
        return cls(directory, Workload(config, dataset), merged)

    def state(self, checkpoint: Checkpoint) -> TrainState:
        return StateBuilder(self.workload, TrainingMetrics(), np.float32(1)).restored(checkpoint)


def evaluate_checkpoint(path: Path, step: int | None = None, **options: Any) -> dict[str, float]:
    checkpoint = find_checkpoint(path, step)
    trial = SavedTrial.open(path, **options)
    metrics = Evaluator(trial.workload, trial.options)(trial.state(checkpoint))
    return {"global_step": checkpoint.step, **metrics}
