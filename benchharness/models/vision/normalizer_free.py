"""The parts that stand in for BatchNorm in normalizer-free networks (Brock et al. 2021)."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.models.vision.residual_parts import SqueezeExcite, stochastic_depth

ALPHA = 0.2
"""Each branch adds ALPHA^2 to the variance, once its `skip_gain` has reached 1."""


def scaled_relu(x: jax.Array) -> jax.Array:
    """Keeps the variance of a standard normal input at 1."""
    return nn.relu(x) * 1.7139588594


def scaled_gelu(x: jax.Array) -> jax.Array:
    """Keeps the variance of a standard normal input at 1."""
    return nn.gelu(x) * 1.7015043497


class StandardizedConv(nn.Conv):
    """A convolution whose kernel is gain (w - mean) / sqrt(fan_in var), for each output channel.

    It subclasses `Conv` and overrides `param`, so that quantization sees the standardized kernel.
    """

    @nn.nowrap
    def param(self, name: str, *args: Any, **options: Any) -> Any:
        stored = super().param(name, *args, **options)
        if name != "kernel":
            return stored
        gain = super().param("gain", nn.initializers.ones, (self.features,))
        kernel = stored.astype(jnp.promote_types(stored.dtype, jnp.float32))
        fan_in_axes = tuple(range(kernel.ndim - 1))
        centred = kernel - kernel.mean(fan_in_axes)
        scale = gain * jax.lax.rsqrt(jnp.maximum(jnp.square(centred).sum(fan_in_axes), 1e-4))
        return (centred * scale).astype(stored.dtype)


def standardized_conv(
    features: int, size: int, stride: int = 1, groups: int = 1, *, name: str
) -> StandardizedConv:
    return StandardizedConv(features, (size, size), stride, feature_group_count=groups, name=name)


class Position(NamedTuple):
    """A block's place in the network, and the settings that depend on it."""

    name: str
    stage: int
    opens_stage: bool
    stride: int
    sigma: float
    """The standard deviation expected of the block's input."""
    drop_rate: float


def positions(stage_depths: Sequence[int], stochastic_depth_rate: float) -> Iterator[Position]:
    sigma = 1.0
    blocks = [(stage, block) for stage, depth in enumerate(stage_depths) for block in range(depth)]
    for index, (stage, block) in enumerate(blocks):
        yield Position(
            name=f"stage{stage + 1}_block{block + 1}",
            stage=stage,
            opens_stage=block == 0,
            stride=2 if stage and not block else 1,
            sigma=sigma,
            drop_rate=stochastic_depth_rate * index / len(blocks),
        )
        # A projection reads the rescaled input, so the variance starts again from 1.
        sigma = math.hypot(sigma if block else 1.0, ALPHA)


class Block(nn.Module):
    """Returns shortcut + ALPHA skip_gain f(h), where h = activation(x) / sigma.

    Attributes:
        layers: The arguments of each `standardized_conv` in f.
        pool_shortcut: Whether the shortcut downsamples by average pooling, instead of a stride.
    """

    position: Position
    layers: tuple[tuple[int, ...], ...]
    activation: Callable[[jax.Array], jax.Array]
    se_ratio: float | None = None
    pool_shortcut: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        branch = h = self.activation(x) / self.position.sigma
        for number, layer in enumerate(self.layers, 1):
            branch = self.activation(branch) if number > 1 else branch
            branch = standardized_conv(*layer, name=f"conv{number}")(branch)
        if self.se_ratio:
            branch = 2 * SqueezeExcite(self.se_ratio, name="se")(branch)  # The gate starts at 1/2.
        if self.position.opens_stage:
            stride = self.position.stride
            if self.pool_shortcut and stride > 1:
                h, stride = nn.avg_pool(h, (2, 2), (2, 2), "SAME", count_include_pad=False), 1
            x = standardized_conv(branch.shape[-1], 1, stride, name="projection")(h.astype(x.dtype))
        rate = self.position.drop_rate
        branch = stochastic_depth(branch, rate, train, rescale=False)
        return x + ALPHA * self.param("skip_gain", nn.initializers.zeros, ()) * branch
