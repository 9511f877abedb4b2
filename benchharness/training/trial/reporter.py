"""What a report measures: the evaluation's metrics and the callbacks' values."""

import warnings
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from benchharness.errors import InputError
from benchharness.params.paths import by_path
from benchharness.training.evaluation.evaluator import Evaluator
from benchharness.training.initial_state import state_template
from benchharness.training.setup import TrialSetup
from benchharness.training.trial.callbacks import Callbacks
from benchharness.training.trial.memory import check_evaluation_fits
from benchharness.training.trial.stopping import Stopping

_OWN_COLUMNS = (
    "global_step",
    "epoch",
    "learning_rate",
    "train_cost",
    "grad_norm",
    "preemption_count",
    "train_time",
    "eval_time",
    "train_steps_per_sec",
    "overall_steps_per_sec",
)
_RANKING_METRICS = ("auc_roc", "average_precision")


class Reporter:
    """Building one compiles the evaluation, and checks the column that early stopping watches.

    Attributes:
        columns: All but those of callbacks, which name theirs only when they run.
        callback_prefixes: What the columns of callbacks start with.
    """

    def __init__(self, setup: TrialSetup, directory: Path) -> None:
        self.evaluator, self.callbacks = Evaluator.of(setup), Callbacks(setup, directory)
        self.layer_norms = [path[1:] for path in by_path(state_template(setup).tally.layer_norms)]
        self.columns = [*_OWN_COLUMNS, *self.evaluator.columns, *self.layer_norms]
        self.callback_prefixes = self.callbacks.prefixes
        for executable in self.evaluator.executables.values():
            check_evaluation_fits(executable)
        _check_has_two_classes(setup, self.evaluator.examples, self.columns)
        Stopping(setup.options).check_target(self.columns, self.callback_prefixes)


def _check_has_two_classes(
    setup: TrialSetup, evaluated: Mapping[str, np.ndarray], columns: Collection[str]
) -> None:
    """AUC needs both. Refuses for `valid`, by which trials are judged, and warns for `test`."""
    for split in ("valid", "test"):
        undefined = [f"{split}/{name}" for name in _RANKING_METRICS if f"{split}/{name}" in columns]
        if not undefined or _has_two_classes(setup, split, evaluated[split]):
            continue
        message = (
            f"{split} has one class in the {len(evaluated[split]):,} examples that are evaluated, "
            f"so {undefined[0]} is undefined. Evaluate more examples, split by class (a table has "
            "the hparam stratify), or choose other metrics."
        )
        if split != "test":
            raise InputError(message)
        warnings.warn(message)


def _has_two_classes(setup: TrialSetup, split: str, indices: np.ndarray) -> bool:
    """Whether any task has. It reads only until it finds one."""
    dataset, size = setup.dataset, setup.options.eval_batch_size or setup.config.training.batch_size
    size = min(size, len(indices))
    lowest, highest = np.array(np.inf), np.array(-np.inf)
    for start in range(0, len(indices), size):
        batch = dataset.splits[split].read(
            indices.take(range(start, start + size), mode="wrap"), None
        )
        batch = dataset.prepare(batch) if dataset.prepare else batch
        targets = np.asarray(batch["targets"]).reshape(len(batch["targets"]), -1)
        is_known = (
            np.asarray(batch.get("weights", np.ones(len(targets)))).reshape(len(targets), -1) > 0
        )
        labels = targets if dataset.spec.target_kind == "classes" else targets > 0.5
        lowest = np.minimum(lowest, np.where(is_known, labels, np.inf).min(0))
        highest = np.maximum(highest, np.where(is_known, labels, -np.inf).max(0))
        if (lowest < highest).any():
            return True
    return False
