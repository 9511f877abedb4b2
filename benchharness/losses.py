"""Losses: `(outputs, targets) -> the loss of each example, token or label`.

The harness sums over any axes that the batch's weights lack, then takes the weighted mean.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import NonNegative
from benchharness.params.paths import Tree
from benchharness.registry import losses


def dense_targets(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """`targets` in the shape of `outputs`: class labels become one-hot."""
    if are_labels(outputs, targets):
        return jax.nn.one_hot(targets, outputs.shape[-1], dtype=outputs.dtype)
    return targets.reshape(outputs.shape).astype(outputs.dtype)


def are_labels(outputs: jax.Array, targets: jax.Array) -> bool:
    return jnp.issubdtype(targets.dtype, jnp.integer) and targets.shape == outputs.shape[:-1]


def weighted_sum(values: jax.Array, weights: jax.Array) -> jax.Array:
    """Sums `values` times `weights`. Entries of weight 0 are ignored, even if NaN or infinite."""
    per_weight = values.reshape(*weights.shape, -1).sum(-1)
    return jnp.where(weights != 0, per_weight * weights, 0).sum()


@losses.register("cross_entropy")
def cross_entropy(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Softmax cross-entropy, in nats, against labels or probabilities."""
    if outputs.shape[-1] == 1:
        raise InputError(
            "cross-entropy needs two or more classes, and this dataset has one output. Choose "
            "--loss and --metrics that suit it. (benchharness list losses)"
        )
    return optax.softmax_cross_entropy(outputs, dense_targets(outputs, targets))


@losses.register("token_cross_entropy")
def token_cross_entropy(
    outputs: jax.Array, targets: jax.Array, *, z_loss: NonNegative = 0.0
) -> jax.Array:
    """Softmax cross-entropy for large vocabularies, with PaLM's z-loss.

    Args:
        z_loss: Each token's loss gains this times the square of its log-normalizer.
    """
    log_normalizer = jax.nn.logsumexp(outputs, axis=-1)
    if are_labels(outputs, targets):
        # XLA fuses this comparison into the sum. A look-up's gradient would be a scatter.
        is_target = targets[..., None] == jnp.arange(outputs.shape[-1])
        loss = log_normalizer - jnp.where(is_target, outputs, 0).sum(-1)
    else:
        loss = cross_entropy(outputs, targets)
    return loss + z_loss * jnp.square(log_normalizer) if z_loss else loss


@losses.register("sigmoid_binary_cross_entropy")
def sigmoid_binary_cross_entropy(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """The cross-entropy of each output as an independent logit."""
    return optax.sigmoid_binary_cross_entropy(outputs, dense_targets(outputs, targets))


@losses.register("sigmoid_mean_squared_error")
def sigmoid_mean_squared_error(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """The squared error of each output's sigmoid, summed over outputs."""
    return jnp.square(jax.nn.sigmoid(outputs) - dense_targets(outputs, targets))


@losses.register("mean_squared_error")
def mean_squared_error(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Half the squared error, summed over outputs."""
    return 0.5 * jnp.square(outputs - dense_targets(outputs, targets))


@losses.register("mean_absolute_error")
def mean_absolute_error(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """The absolute error, summed over outputs."""
    return jnp.abs(outputs - dense_targets(outputs, targets))


@losses.register("pixel_absolute_error")
def pixel_absolute_error(outputs: jax.Array, targets: Tree) -> jax.Array:
    """The absolute error, averaged over an example's pixels. Of a dict, `image` is the target."""
    image = targets["image"] if isinstance(targets, Mapping) else targets
    return mean_absolute_error(outputs, image).reshape(len(outputs), -1).mean(-1)


@losses.register("ctc")
def ctc(outputs: Tree, targets: Tree) -> jax.Array:
    """Connectionist temporal classification (Graves et al. 2006), in nats per target token.

    The outputs are `logits` and `lengths`, and the targets `tokens` and `lengths`. Token 0 is the
    blank. With too few outputs for its tokens, an example's loss is infinite.
    """
    require_keys("the loss ctc", "outputs", outputs, ("logits", "lengths"))
    require_keys("the loss ctc", "targets", targets, ("tokens", "lengths"))
    logits, tokens = outputs["logits"], targets["tokens"]
    is_silence = jnp.arange(logits.shape[1]) >= outputs["lengths"][:, None]
    is_padding = jnp.arange(tokens.shape[1]) >= targets["lengths"][:, None]
    paddings = is_silence.astype(logits.dtype), is_padding.astype(logits.dtype)
    nats = optax.ctc_loss(logits, paddings[0], tokens, paddings[1])
    # Optax would give a large finite number. Two equal tokens need a blank between them.
    repeats = ((tokens[:, 1:] == tokens[:, :-1]) & ~is_padding[:, 1:]).sum(-1)
    fits = targets["lengths"] + repeats <= outputs["lengths"]
    return jnp.where(fits, nats, jnp.inf) / jnp.maximum(targets["lengths"], 1)


def require_keys(user: str, name: str, tree: Tree, keys: tuple[str, ...]) -> None:
    if not (isinstance(tree, Mapping) and tree.keys() >= {*keys}):
        raise InputError(
            f"{user} needs {name} that are a dict of {', '.join(keys)}. Choose a --loss and "
            "--metrics that suit this model and dataset."
        )
