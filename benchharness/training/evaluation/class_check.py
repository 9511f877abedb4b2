"""Finds, before training, a split on which AUC and average precision would be NaN."""

import warnings
from collections.abc import Collection, Mapping

import numpy as np

from benchharness.errors import InputError
from benchharness.training.setup import TrialSetup

_RANKING_METRICS = ("auc_roc", "average_precision")


def check_has_two_classes(
    setup: TrialSetup, evaluated: Mapping[str, np.ndarray], columns: Collection[str]
) -> None:
    """Refuses for `valid`, by which trials are judged, and warns for `test`."""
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
