"""What a metric bundle may receive and return."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from benchharness.params.paths import Tree

WholeSplit = Callable[[np.ndarray, np.ndarray, np.ndarray], float]
"""A metric that needs the whole split: a NumPy function of its outputs, targets and weights."""


@dataclasses.dataclass(frozen=True)
class OfMeans:
    """A metric that is a function of means over the split, so that no outputs are kept.

    `names` are metrics of the same bundle, or `amounts` of the batch. If the data lacks one of
    them, the metric is left out.
    """

    function: Callable[..., float]
    names: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class CorpusMetric:
    """A metric such as BLEU or the word error rate: a function of counts summed over the split.

    A metric bundle returns it in place of an array. The counts are made on the host, batch by
    batch, and nothing else is kept.

    Attributes:
        rows: Arrays, or dicts of them, with examples on the first axis, such as decoded tokens.
        statistics: Takes one example's part of each of `rows` in NumPy, and returns a list of
            numbers. It is called once for each example, whatever its weight.
        score: Takes the sum of each of those numbers, and returns the metric.

    Example:
        >>> @bh.registry.metrics.register("precision_of_class_0")
        ... def precision_of_class_0(outputs, targets):
        ...     def count(guess, label):
        ...         return [guess == label == 0, guess == 0]
        ...     rows = outputs.argmax(-1), targets
        ...     return {"precision": bh.CorpusMetric(rows, count, lambda hits, n: hits / n)}
        >>> hps = bh.build_hparams(hparam_overrides={"metrics": "precision_of_class_0"})
        >>> *_, last = bh.train(hps, "runs/precision/1", num_train_steps=100)
        >>> last["valid/precision"] > 0.8
        True
    """

    rows: tuple[Tree, ...]
    statistics: Callable[..., Sequence[float]]
    score: Callable[..., float]


Bundle = dict[str, jax.Array | WholeSplit | OfMeans | CorpusMetric]


class Evaluation(Protocol):
    """What a bundle gets if it has a third positional parameter without a default."""

    @property
    def inputs(self) -> Tree:
        """The batch's inputs."""

    @property
    def weights(self) -> jax.Array:
        """The batch's weights."""

    @property
    def to_text(self) -> Callable[[np.ndarray], str]:
        """The dataset's function from one example's tokens to text, for use on the host."""

    def apply(self, method: str, *args: Any, **kwargs: Any) -> Tree:
        """Calls a method of the model, with the parameters that are being evaluated."""
