"""The bundles for classes, tokens, binary labels and real values."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchharness import losses
from benchharness.errors import InputError
from benchharness.metrics.protocol import Bundle, OfMeans, WholeSplit
from benchharness.registry import metrics


def _labels(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    return losses.dense_targets(outputs, targets).argmax(-1)


@metrics.register("classification_metrics")
def classification_metrics(outputs: jax.Array, targets: jax.Array) -> Bundle:
    """`error_rate` and `ce_loss`."""
    return {
        "error_rate": _outside_top(1, outputs, targets),
        "ce_loss": losses.cross_entropy(outputs, targets),
    }


@metrics.register("top5_classification_metrics")
def top5_classification_metrics(outputs: jax.Array, targets: jax.Array) -> Bundle:
    """`error_rate`, `top5_error_rate` and `ce_loss`."""
    top5 = {"top5_error_rate": _outside_top(5, outputs, targets)}
    return classification_metrics(outputs, targets) | top5


@metrics.register("language_model_metrics")
def language_model_metrics(outputs: jax.Array, targets: jax.Array) -> Bundle:
    """`error_rate`, `ce_loss` and `perplexity`; and `bits_per_byte`, if the bytes are known."""
    if not losses.are_labels(outputs, targets):
        raise InputError(
            "language_model_metrics needs tokens or classes as targets. Choose --metrics that "
            "suit this dataset. (benchharness list metrics)"
        )
    own = jnp.take_along_axis(outputs, targets[..., None], axis=-1)[..., 0]
    nats = jax.nn.logsumexp(outputs.astype(jnp.float32), axis=-1) - own
    return {
        "error_rate": (outputs.argmax(-1) != targets) | jnp.isnan(nats),
        "ce_loss": nats,
        "perplexity": OfMeans(np.exp, ("ce_loss",)),
        "bits_per_byte": OfMeans(_bits_per_byte, ("ce_loss", "bytes")),
    }


def _bits_per_byte(nats_per_token: float, bytes_per_token: float) -> float:
    return nats_per_token / bytes_per_token / math.log(2)


@metrics.register("binary_classification_metrics")
def binary_classification_metrics(outputs: jax.Array, targets: jax.Array) -> Bundle:
    """`ce_loss`, `average_precision` and `auc_roc`."""
    return {
        "ce_loss": losses.sigmoid_binary_cross_entropy(outputs, targets),
        "average_precision": _mean_over_tasks("average_precision_score"),
        "auc_roc": _mean_over_tasks("roc_auc_score"),
    }


@metrics.register("binary_loss_metrics")
def binary_loss_metrics(outputs: jax.Array, targets: jax.Array) -> Bundle:
    """`ce_loss` alone, for splits that are too large to keep every output."""
    return {"ce_loss": losses.sigmoid_binary_cross_entropy(outputs, targets)}


@metrics.register("binary_classification_metrics_ogbg_map")
def binary_classification_metrics_ogbg_map(outputs: jax.Array, targets: jax.Array) -> Bundle:
    """`ce_loss`, and `average_precision` over the tasks that have both classes."""
    return {
        "ce_loss": losses.sigmoid_binary_cross_entropy(outputs, targets),
        "average_precision": _mean_over_tasks("average_precision_score"),
        "num_examples": lambda outputs, targets, weights: len(outputs),  # Graphs, not labels.
    }


@metrics.register("binary_autoencoder_metrics")
def binary_autoencoder_metrics(outputs: jax.Array, targets: jax.Array) -> Bundle:
    """`sigmoid_binary_cross_entropy` and `sigmoid_mean_squared_error`."""
    return {
        "sigmoid_binary_cross_entropy": losses.sigmoid_binary_cross_entropy(outputs, targets),
        "sigmoid_mean_squared_error": losses.sigmoid_mean_squared_error(outputs, targets),
    }


@metrics.register("regression_metrics")
def regression_metrics(outputs: jax.Array, targets: jax.Array) -> Bundle:
    """`mean_squared_error` and `mean_absolute_error`, as the losses of those names."""
    return {
        "mean_squared_error": losses.mean_squared_error(outputs, targets),
        "mean_absolute_error": losses.mean_absolute_error(outputs, targets),
    }


def _outside_top(k: int, outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Whether the label is outside the top `k`. Ties go to the lower class; NaN is an error."""
    labels = _labels(outputs, targets)[..., None]
    own = jnp.take_along_axis(outputs, labels, axis=-1)
    ahead = (outputs > own) | ((outputs == own) & (jnp.arange(outputs.shape[-1]) < labels))
    return (ahead.sum(-1) >= k) | jnp.isnan(outputs).any(-1)


def _mean_over_tasks(sklearn_score: str) -> WholeSplit:
    """A scikit-learn score, averaged over the tasks that have both classes."""

    def compute(outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
        import sklearn.metrics

        score: Any = getattr(sklearn.metrics, sklearn_score)
        if targets.size != outputs.size:  # Class labels: each class against the rest.
            targets = targets[..., None] == np.arange(outputs.shape[-1])
        outputs, targets, weights = (a.reshape(len(a), -1) for a in (outputs, targets, weights))
        # scikit-learn may count in its inputs' dtype, and float32 cannot count past 2^24.
        outputs, weights = np.broadcast_arrays(outputs.astype(float), weights.astype(float))
        if not np.isfinite(outputs[weights > 0]).all():
            return math.nan
        scores = [
            score(truth[weight > 0], output[weight > 0], sample_weight=weight[weight > 0])
            for output, truth, weight in zip(outputs.T, targets.T > 0.5, weights.T, strict=True)
            if len(np.unique(truth[weight > 0])) == 2
        ]
        return float(np.mean(scores)) if scores else math.nan

    return compute
