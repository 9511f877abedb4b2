"""Calls a metric bundle on one batch, and sums the statistics of its corpus metrics on the host."""

import contextlib
import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from benchharness.datasets.core.splits import Batch
from benchharness.errors import InputError, blaming
from benchharness.hyperparameters.config import Choice
from benchharness.metrics.protocol import Bundle, CorpusMetric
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


@dataclasses.dataclass(frozen=True)
class CorpusScorer:
    """A `CorpusMetric` without its arrays, so that it outlives the trace.

    Each process gets all the rows of a batch, so all find the same sums, and none are exchanged.
    """

    name: str
    statistics: Callable[..., Sequence[float]]
    score: Callable[..., float]

    @classmethod
    def of(cls, name: str, metric: CorpusMetric, batch_size: int) -> "CorpusScorer":
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(metric.rows)]
        if not isinstance(metric.rows, tuple | list) or {s[:1] for s in shapes} != {(batch_size,)}:
            raise InputError(
                f"the rows of the metric {name} must be a tuple of arrays, each with the batch's "
                f"{batch_size} examples on its first axis. They are a "
                f"{type(metric.rows).__name__} with the shapes {shapes}."
            )
        return cls(name, metric.statistics, metric.score)

    def of_batch(self, rows: Tree, counts: np.ndarray) -> np.ndarray:
        """The sums over the rows that count. In a pack, each array has a first axis of lanes."""
        if counts.ndim > 1:
            lanes = [self.of_batch(_at(rows, lane), own) for lane, own in enumerate(counts)]
            return np.stack(np.broadcast_arrays(*lanes))  # A lane that is not due counts nothing.
        real = np.flatnonzero(counts).tolist()
        with blaming(f"the metric {self.name}"):
            return self._sum(self.statistics(*_at(rows, row)) for row in real)

    def of_split(self, batches: Iterable[np.ndarray]) -> float:
        with blaming(f"the metric {self.name}"), np.errstate(all="ignore"):
            return float(self.score(*self._sum(batches)))

    def _sum(self, parts: Iterable[Sequence[float] | np.ndarray]) -> np.ndarray:
        arrays = [np.atleast_1d(np.asarray(part, np.float64)) for part in parts]
        if len(shapes := {array.shape for array in arrays}) > 1:
            raise InputError(
                f"the statistics of the metric {self.name} must be as many numbers for each "
                f"example, but have the shapes {sorted(shapes)}."
            )
        return np.sum(arrays, axis=0)


def _at(rows: Tree, index: int) -> Tree:
    return jax.tree.map(operator.itemgetter(index), rows)
