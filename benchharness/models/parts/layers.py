"""Activations, normalizers and embeddings that several models use."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchharness.errors import InputError

Activation = Literal["relu", "leaky_relu", "elu", "gelu", "silu", "swish", "tanh", "sigmoid", "id"]
Normalizer = Literal["batch_norm", "layer_norm", "none"]


def activation(name: Activation) -> Callable[[jax.Array], jax.Array]:
    return (lambda x: x) if name == "id" else getattr(nn, name)


def require_shape(x: jax.Array, shape: tuple[int, ...], model: str) -> None:
    """Checks the input's size, for a model whose parameter shapes depend on it."""
    if math.prod(x.shape[1:]) != math.prod(shape):
        raise InputError(
            f"{model} is built for inputs of shape {shape}, and cannot also take {x.shape[1:]}. "
            "Leave out eval_image_size."
        )


class ChannelDropout(nn.Dropout):
    """Drops whole channels of images. Unlike stochastic depth, it takes a submission's rate."""

    broadcast_dims: Sequence[int] = (1, 2)


class BatchNorm(nn.Module):
    """Batch normalization over the global batch, or over ghost batches of `virtual_batch_size`.

    It has the same variables as `nn.BatchNorm`, which lacks ghost batches. `mask` is False for
    padding rows. The parameter `scale` holds the scale minus `scale_offset`.
    """

    train: bool
    virtual_batch_size: int | None = None
    momentum: float = 0.9
    epsilon: float = 1e-5
    scale_init: nn.initializers.Initializer = nn.initializers.ones
    scale_offset: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        channels = x.shape[-1]
        scale = self.param("scale", self.scale_init, (channels,))
        bias = self.param("bias", nn.initializers.zeros, (channels,))
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, channels)
        running_var = self.variable("batch_stats", "var", jnp.ones, channels)

        measuring = self.train and not self.is_initializing()
        groups = self._num_groups(len(x)) if measuring else 1
        x_GxNxC = jnp.asarray(x).reshape(groups, -1, channels)
        x_GxNxC = x_GxNxC.astype(jnp.promote_types(x.dtype, jnp.float32))
        mean, var = running_mean.value, running_var.value
        if measuring:
            # A batch of only padding, such as molecules without bonds, must not give 0 / 0.
            where = None if mask is None else (mask | ~mask.any()).reshape(groups, -1, 1)
            mean = x_GxNxC.mean(1, keepdims=True, where=where)
            var = jnp.maximum(jnp.square(x_GxNxC).mean(1, keepdims=True, where=where) - mean**2, 0)
            for running, value in ((running_mean, mean), (running_var, var)):
                change = (1 - self.momentum) * (value.mean((0, 1)) - running.value)
                running.value += change if mask is None else change * mask.any()
        if self.scale_offset:
            scale = scale.astype(x_GxNxC.dtype) + self.scale_offset
        y = (x_GxNxC - mean) * (jax.lax.rsqrt(var + self.epsilon) * scale) + bias
        return y.reshape(x.shape).astype(x.dtype)

    def _num_groups(self, batch_size: int) -> int:
        size = self.virtual_batch_size or batch_size
        if batch_size % size:
            raise InputError(f"virtual_batch_size ({size}) must divide the batch ({batch_size}).")
        return batch_size // size


def normalizer(
    name: Normalizer, train: bool, virtual_batch_size: int | None = None
) -> Callable[[jax.Array], jax.Array]:
    """A new layer of the named kind."""
    if name == "batch_norm":
        return BatchNorm(train, virtual_batch_size)
    return nn.LayerNorm() if name == "layer_norm" else lambda x: x


def embed_columns(ids_BxF: jax.Array, vocab_sizes: tuple[int, ...], width: int) -> jax.Array:
    """Embeds categorical columns in one shared table, with a separate range of rows for each."""
    offsets = np.cumsum([0, *vocab_sizes[:-1]])
    return nn.Embed(sum(vocab_sizes), width)(ids_BxF.astype(jnp.int32) + offsets)
