"""Parts that the ImageNet models share."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from benchharness.models.parts.pooling import max_pool

_HE_FAN_OUT = nn.initializers.variance_scaling(2, "fan_out", "normal")


def conv(features: int, size: int, stride: int = 1, *, name: str) -> nn.Conv:
    """A convolution without bias, padded symmetrically as in PyTorch (strided SAME is not)."""
    return nn.Conv(
        features,
        (size, size),
        stride,
        padding=size // 2,
        use_bias=False,
        kernel_init=_HE_FAN_OUT,
        name=name,
    )


def stem_pool(x: jax.Array) -> jax.Array:
    return max_pool(x, 3, 2, ((1, 1), (1, 1)))


def classify(x: jax.Array, num_classes: int, dropout_rate: float, train: bool) -> jax.Array:
    """Global average pooling, dropout and the layer `head`, inside the calling module."""
    x = nn.Dropout(dropout_rate, deterministic=not train)(x.mean((1, 2)))
    return nn.Dense(num_classes, kernel_init=nn.initializers.normal(0.01), name="head")(x)


def stochastic_depth(x: jax.Array, rate: float, train: bool, rescale: bool = True) -> jax.Array:
    """Drops a residual branch per example. `rescale` divides the kept ones by 1 - rate."""
    kept = nn.Dropout(rate, broadcast_dims=(1, 2, 3), deterministic=not train)(x)
    return kept if rescale or not train else kept * (1 - rate)


class SqueezeExcite(nn.Module):
    """Gates each channel by a function of all the channels' means (Hu et al. 2018)."""

    ratio: float
    activation: Callable[[Any], Any] = nn.relu

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        channels = x.shape[-1]
        hidden = nn.Dense(max(int(channels * self.ratio), 1), name="squeeze")(x.mean((1, 2)))
        gate = nn.sigmoid(nn.Dense(channels, name="excite")(self.activation(hidden)))
        return x * gate[:, None, None]
