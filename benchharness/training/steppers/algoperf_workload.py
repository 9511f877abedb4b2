"""A trial's model and loss, in the form of AlgoPerf's `Workload`."""

import dataclasses
import functools
import importlib
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchharness.bridges.algoperf.dropout import DropoutOverride
from benchharness.bridges.algoperf.parameter_types import type_name
from benchharness.datasets.core.splits import Batch
from benchharness.params.paths import Tree, by_path, map_with_path
from benchharness.training.setup import TrialSetup
from benchharness.training.step.objective import Objective, check_per_example

_LOSS_TYPES = {
    "cross_entropy": "SOFTMAX_CROSS_ENTROPY",
    "token_cross_entropy": "SOFTMAX_CROSS_ENTROPY",
    "sigmoid_binary_cross_entropy": "SIGMOID_CROSS_ENTROPY",
    "mean_squared_error": "MEAN_SQUARED_ERROR",
    "mean_absolute_error": "MEAN_ABSOLUTE_ERROR",
    "pixel_absolute_error": "MEAN_ABSOLUTE_ERROR",
    "ctc": "CTC_LOSS",
}


class SubmissionWorkload:
    """The public names are AlgoPerf's. It is hashed by identity, as a static argument of `jit`."""

    metrics_logger = None

    def __init__(self, setup: TrialSetup, losses: list[tuple[float, float]]) -> None:
        """Each run of `loss_fn`, compiled or not, adds its sum and its weight to `losses`."""
        self._setup, self._workload, self._losses = setup, setup.workload, losses
        self._spec = spec = importlib.import_module("algoperf.spec")
        model, splits = self._workload.abstract_model, setup.dataset.splits
        self._statistics = by_path(model.model_state.get("batch_stats", {}))
        self.step_hint = setup.num_steps
        self.max_allowed_runtime_sec = setup.options.max_train_secs or math.inf
        self.num_train_examples = setup.dataset.spec.train_size
        self.num_validation_examples = len(splits.get("valid", ()))
        self.num_test_examples = len(splits.get("test", ()))
        self.loss_type = getattr(spec.LossType, _LOSS_TYPES.get(setup.config.loss.name, ""), None)
        self.param_shapes = jax.tree.map(lambda w: spec.ShapeTuple(w.shape), model.params)
        self.model_params_types = map_with_path(
            lambda path, _: spec.ParameterType[
                type_name(path, self._workload.roles, self._statistics)
            ],
            model.params,
        )

    def is_output_params(self, param_key: str) -> bool:
        heads = (path for path, row in self._workload.roles.items() if row.role == "head")
        return any(path.split("/")[1] == param_key for path in heads)

    def model_fn(
        self,
        params: Tree,
        augmented_and_preprocessed_input_batch: Batch,
        model_state: Tree,
        mode: Any,
        rng: jax.Array,
        update_batch_norm: bool,
        dropout_rate: Any = None,
        use_running_average_bn: bool | None = None,
    ) -> tuple[jax.Array, Tree]:
        """As in AlgoPerf, BatchNorm follows `update_batch_norm`, and dropout follows `mode`."""
        drops = mode == self._spec.ForwardPassMode.TRAIN
        if use_running_average_bn is None:
            use_running_average_bn = not update_batch_norm
        trains = not use_running_average_bn if self._statistics else drops
        dropout = DropoutOverride(dropout_rate, rng if drops else None, trains)
        inputs = augmented_and_preprocessed_input_batch["inputs"]
        key = (jax.random.key(0) if rng is None else rng) if trains else None
        with dropout.intercepting():
            outputs, new_state = self._workload.network.apply(params, model_state, inputs, 0, key)
        if drops and dropout_rate is not None:
            self._warn_of_lost_dropout(dropout.replaced)
        return outputs, new_state if update_batch_norm else model_state

    def loss_fn(
        self,
        label_batch: jax.Array,
        logits_batch: jax.Array,
        mask_batch: jax.Array | None = None,
        label_smoothing: Any = 0.0,
    ) -> dict[str, jax.Array]:
        workload = self._workload
        if workload.dataset.spec.target_kind == "values":  # As in AlgoPerf's own regression.
            label_smoothing = None
            self._warn_if_given("label_smoothing", "the dataset has real values")
        elif not workload.has_aligned_targets:
            label_smoothing = None
            self._warn_if_given("label_smoothing", "the targets are no label for each output")
        training = dataclasses.replace(workload.training, label_smoothing=label_smoothing)
        targets = Objective(workload, training).smoothed(logits_batch, label_batch)
        values = workload.loss(logits_batch, targets)
        weights = jnp.ones(values.shape[: self._weight_rank]) if mask_batch is None else mask_batch
        check_per_example(values, weights, f"the loss {workload.loss.name}")
        per_weight = values.reshape(*weights.shape, -1).sum(-1)
        per_example = jnp.where(weights != 0, per_weight * weights, 0)
        summed, count = per_example.sum(), weights.sum()
        # A callback is the only way out of the submission's `jit`, which need not return the loss.
        # A pure one keeps JAX's fast dispatch, and the factor keeps it from being optimized away.
        totals, scalar = jax.lax.stop_gradient((summed, count)), jax.ShapeDtypeStruct((), "float32")
        one = jax.pure_callback(self._note_loss, scalar, *totals, vmap_method="broadcast_all")
        return {"summed": summed * one, "n_valid_examples": count, "per_example": per_example * one}

    @functools.cached_property
    def _weight_rank(self) -> int:
        return jax.eval_shape(self._workload.prepare, self._workload.example)["weights"].ndim

    def _note_loss(self, summed: Any, count: Any) -> np.ndarray:
        """Under `vmap` the arguments are arrays."""
        summed, count = np.asarray(summed, np.float64), np.asarray(count, np.float64)
        self._losses.append((summed.sum(), count.sum()))
        return np.ones(summed.shape, np.float32)

    def _warn_of_lost_dropout(self, replaced: list[float]) -> None:
        model = self._workload.model.name
        if not replaced:
            self._warn_if_given("dropout_rate", f"the model {model} has no dropout")
        elif any(replaced):
            warnings.warn(
                f"the submission's dropout_rate replaces the {max(replaced)} of the model {model}."
            )

    def _warn_if_given(self, key: str, reason: str) -> None:
        if self._setup.config.optimizer.hparams.get(key):
            warnings.warn(f"opt_hparams.{key} has no effect, since {reason}.")
