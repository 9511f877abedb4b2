"""The layers that the Conformer and DeepSpeech share.

Their norms store the scale minus 1, so that weight decay pulls it towards 1.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.models.parts.layers import BatchNorm

xavier = nn.initializers.xavier_uniform()
dense = functools.partial(nn.Dense, kernel_init=xavier)


def batch_norm(train: bool, momentum: float) -> BatchNorm:
    zeros = nn.initializers.zeros
    return BatchNorm(train, momentum=momentum, epsilon=1e-3, scale_init=zeros, scale_offset=1.0)


def real_frames(lengths_B: jax.Array, size: int) -> jax.Array:
    return jnp.arange(size) < lengths_B[:, None]


class LayerNorm(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.zeros, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        normalized = jax.nn.standardize(wide, epsilon=1e-6)
        return (normalized * (1 + scale.astype(wide.dtype)) + bias).astype(x.dtype)


class Subsample(nn.Module):
    """Two convolutions of stride 2 and a dense layer, which leave a quarter of the frames."""

    channels: int
    width: int

    @nn.compact
    def __call__(self, x_BxTxF: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = x_BxTxF[..., None]
        # What SAME gives at AlgoPerf's length. SAME itself would shift with the padded length.
        for in_time in ((0, 2), (1, 1)):
            x = jnp.where(real_frames(lengths, x.shape[1])[..., None, None], x, 0)
            convolution = nn.Conv(self.channels, (3, 3), 2, (in_time, (0, 1)), kernel_init=xavier)
            x, lengths = nn.relu(convolution(x)), (lengths + 1) // 2
        return dense(self.width)(x.reshape(*x.shape[:2], -1)), lengths
