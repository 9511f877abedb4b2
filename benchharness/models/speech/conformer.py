"""The Conformer (Gulati et al. 2020), in AlgoPerf's form."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchharness.datasets.core.dataset import DataSpec
from benchharness.hyperparameters.bounds import BelowOne, PositiveInt
from benchharness.models.parts.attention import check_heads
from benchharness.models.speech.layers import (
    LayerNorm,
    Subsample,
    batch_norm,
    dense,
    real_frames,
    xavier,
)
from benchharness.registry import models


class ConformerBlock(nn.Module):
    num_heads: int
    mlp_dim: int
    kernel_size: int
    dropout_rate: float
    batch_norm_momentum: float

    @nn.compact
    def __call__(self, x_BxTxD: jax.Array, is_real_BxT: jax.Array, train: bool) -> jax.Array:
        dropout = nn.Dropout(self.dropout_rate, deterministic=not train)
        x = x_BxTxD + 0.5 * dropout(self._feed_forward(x_BxTxD, dropout))
        x += dropout(self._attention(x, is_real_BxT))
        x += dropout(self._convolution(x, is_real_BxT, train))
        x += 0.5 * dropout(self._feed_forward(x, dropout))
        return LayerNorm()(x)

    @nn.nowrap
    def _feed_forward(self, x: jax.Array, dropout: nn.Dropout) -> jax.Array:
        hidden = nn.swish(dense(self.mlp_dim)(LayerNorm()(x)))
        return dense(x.shape[-1])(dropout(hidden))

    @nn.nowrap
    def _attention(self, x: jax.Array, is_real: jax.Array) -> jax.Array:
        scale = self.param("query_scale", nn.initializers.zeros, (x.shape[-1] // self.num_heads,))

        def attend(query: jax.Array, key: jax.Array, value: jax.Array, mask: Any) -> jax.Array:
            scaled = query * (nn.softplus(scale) / math.log(2))
            return nn.dot_product_attention(scaled, key, value, mask=mask)

        attention = nn.MultiHeadDotProductAttention(
            self.num_heads, kernel_init=xavier, attention_fn=attend, name="attention"
        )
        return attention(LayerNorm()(x), mask=is_real[:, None, None, :])

    @nn.nowrap
    def _convolution(self, x: jax.Array, is_real: jax.Array, train: bool) -> jax.Array:
        width, x = x.shape[-1], LayerNorm()(x)
        x = jnp.where(is_real[..., None], dense(width)(x) * nn.sigmoid(dense(width)(x)), 0)
        x = nn.Conv(
            width, self.kernel_size, feature_group_count=width, use_bias=False, kernel_init=xavier
        )(x)
        return dense(width)(nn.swish(batch_norm(train, self.batch_norm_momentum)(x, is_real)))


class Conformer(nn.Module):
    vocab_size: int
    width: int
    subsample_channels: int
    num_layers: int
    num_heads: int
    mlp_dim: int
    kernel_size: int
    dropout_rate: float
    batch_norm_momentum: float

    @nn.compact
    def __call__(self, inputs: dict[str, jax.Array], train: bool) -> dict[str, jax.Array]:
        subsample = Subsample(self.subsample_channels, self.width)
        x, lengths = subsample(inputs["features"], inputs["lengths"])
        x += _positions(*x.shape[1:]).astype(x.dtype)
        x = nn.Dropout(self.dropout_rate, deterministic=not train)(x)
        sizes = self.num_heads, self.mlp_dim, self.kernel_size
        for _ in range(self.num_layers):
            block = ConformerBlock(*sizes, self.dropout_rate, self.batch_norm_momentum)
            x = block(x, real_frames(lengths, x.shape[1]), train)
        return {"logits": dense(self.vocab_size, name="head")(LayerNorm()(x)), "lengths": lengths}


def _positions(length: int, width: int) -> jax.Array:
    """Unlike in `attention.sinusoids`, the longest wavelength is 10,000 times the shortest."""
    angles = jnp.arange(length)[:, None] * np.geomspace(1, 1e-4, (width + 1) // 2)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)[:, :width]


@models.register("conformer", suggests={"optimizer": "adam", "lr_hparams.base_lr": 1e-3})
def conformer(
    data: DataSpec,
    *,
    width: PositiveInt = 512,
    num_layers: PositiveInt = 4,
    num_heads: PositiveInt = 8,
    mlp_dim: PositiveInt | None = None,
    kernel_size: PositiveInt = 5,
    subsample_channels: PositiveInt | None = None,
    dropout_rate: BelowOne = 0.1,
    batch_norm_momentum: BelowOne = 0.999,
) -> nn.Module:
    """A Conformer encoder for CTC. The defaults are AlgoPerf's.

    Args:
        mlp_dim: The feed-forward layers' hidden size. By default, four times `width`.
        kernel_size: The frames that the depthwise convolution spans.
        subsample_channels: The channels of the first two convolutions. By default, `width`.
        batch_norm_momentum: For the running statistics. Lower it for a run of few steps.
    """
    data.require("conformer", "audio")
    check_heads("width", width, num_heads)
    sizes = subsample_channels or width, num_layers, num_heads, mlp_dim or 4 * width, kernel_size
    return Conformer(data.num_outputs, width, *sizes, dropout_rate, batch_norm_momentum)
