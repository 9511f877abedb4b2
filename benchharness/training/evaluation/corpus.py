"""Sums the statistics of a corpus metric on the host.

Each process gets all the rows of a batch, so all find the same sums, and none are exchanged.
"""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np

from benchharness.errors import InputError, blaming
from benchharness.metrics.protocol import CorpusMetric
from benchharness.params.paths import Tree


@dataclasses.dataclass(frozen=True)
class CorpusScorer:
    """A `CorpusMetric` without its arrays, so that it outlives the trace."""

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
