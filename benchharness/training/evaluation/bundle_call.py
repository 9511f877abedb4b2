"""Calls a metric bundle on one batch, with what its signature asks for."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchharness.datasets.core.splits import Batch
from benchharness.errors import InputError
from benchharness.hyperparameters.config import Choice
from benchharness.metrics.protocol import Bundle
from benchharness.params.paths import Tree
from benchharness.training.step.objective import explaining_trees
from benchharness.training.workload.description import Workload


@dataclasses.dataclass(frozen=True)
class BatchEvaluation:
    """Traced: the `Evaluation` of one model on one batch."""

    _workload: Workload
    _metrics: Choice
    _params: Tree
    _model_state: Tree
    _step: jax.Array
    _batch: Batch

    @property
    def inputs(self) -> Tree:
        return self._batch["inputs"]

    @property
    def weights(self) -> jax.Array:
        return self._batch["weights"]

    @property
    def to_text(self) -> Callable[[np.ndarray], str]:
        if (to_text := self._workload.dataset.to_text) is None:
            raise InputError(
                f"the metrics {self._metrics.name} need text, but the dataset "
                f"{self._workload.dataset_choice.name} has no to_text. Choose --metrics that suit "
                "it. (benchharness list metrics)"
            )
        return to_text

    def apply(self, method: str, *args: Any, **kwargs: Any) -> Tree:
        if not hasattr(type(self._workload.module), method):
            raise InputError(
                f"the metrics {self._metrics.name} call the method {method}, which the model "
                f"{self._workload.model.name} lacks."
            )
        return self._workload.network.call(
            self._params, self._model_state, self.inputs, self._step, method, args, kwargs
        )


def bundle_of(
    workload: Workload, metrics: Choice, params: Tree, model_state: Tree, batch: Batch, step: Tree
) -> tuple[Bundle, Tree]:
    """The metrics of a batch; and its outputs, at least if a metric needs the whole split's."""
    network = workload.network

    def call(outputs: Tree, targets: Tree, *more: Any) -> Bundle:
        with explaining_trees(f"the metric bundle {metrics.name}", outputs, targets):
            return metrics(outputs, targets, *more)

    more = []
    if _takes_evaluation(metrics):
        more.append(BatchEvaluation(workload, metrics, params, model_state, step, batch))
    if more or not metrics.component.is_built_in:  # These may relate the positions.
        outputs, _ = network.apply(params, model_state, batch["inputs"], step)
        return call(outputs, batch["targets"], *more), outputs
    traced: Bundle = {}

    def of_slice(outputs: Tree, targets: Tree) -> Tree:
        traced.update(call(outputs, targets))
        arrays = {name: value for name, value in traced.items() if isinstance(value, jax.Array)}
        return arrays, outputs if any(map(callable, traced.values())) else None

    (arrays, kept), _ = network.map_outputs(of_slice, params, model_state, batch, step)
    return traced | arrays, kept


def _takes_evaluation(metrics: Choice) -> bool:
    """Whether a third parameter is required. One with a default is left at that default."""
    with contextlib.suppress(TypeError):
        inspect.signature(metrics.component.function).bind(None, None, **metrics.hparams)
        return False
    return True
