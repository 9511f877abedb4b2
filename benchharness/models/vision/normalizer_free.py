"""ResNet-50 without normalization layers, and NFNet (Brock et al. 2021)."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.datasets.core.dataset import DataSpec
from benchharness.hyperparameters.bounds import BelowOne, Check, PositiveInt, Sizes
from benchharness.models.parts.layers import max_pool
from benchharness.models.vision.residual_parts import SqueezeExcite, classify, stochastic_depth
from benchharness.models.vision.resnet import BLOCKS_PER_STAGE, Depth, branch_layers
from benchharness.registry import models

ALPHA = 0.2
"""Each branch adds ALPHA^2 to the variance, once its `skip_gain` has reached 1."""
_F0_DEPTHS = (1, 2, 6, 3)
_GROUPS_PER_STAGE = (1, 2, 6, 6)
_STEM = ((8, 2), (4, 1), (2, 1), (1, 2))  # (divisor of group_width, stride) for each layer.

GroupWidth = Annotated[int, Check("a positive multiple of 8", lambda n: n > 0 and n % 8 == 0)]
StageDepths = Annotated[tuple[PositiveInt, ...], Check("1 to 4 stages", lambda d: 0 < len(d) < 5)]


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


class NFResNet(nn.Module):
    num_classes: int
    num_layers: int
    stage_depths: tuple[int, ...]
    num_filters: int
    dropout_rate: float
    stochastic_depth_rate: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = standardized_conv(self.num_filters, 7, 2, name="stem_conv")(x)
        x = max_pool(x, 3, 2, "SAME")
        for at in positions(self.stage_depths, self.stochastic_depth_rate):
            layers = branch_layers(self.num_layers, self.num_filters * 2**at.stage, at.stride)
            x = Block(at, layers, scaled_relu, name=at.name)(x, train)
        return classify(scaled_relu(x), self.num_classes, self.dropout_rate, train)


@models.register("nf_resnet")
def nf_resnet(
    data: DataSpec,
    *,
    num_layers: Depth = 50,
    stage_depths: Sizes | None = None,
    num_filters: PositiveInt = 64,
    dropout_rate: BelowOne = 0.0,
    stochastic_depth_rate: BelowOne = 0.0,
) -> nn.Module:
    """The shape of `resnet`, with standardized kernels in place of BatchNorm."""
    data.require("nf_resnet", "images")
    depths = stage_depths or BLOCKS_PER_STAGE[num_layers]
    return NFResNet(
        data.num_outputs, num_layers, depths, num_filters, dropout_rate, stochastic_depth_rate
    )


class NFNet(nn.Module):
    num_classes: int
    stage_depths: tuple[int, ...]
    group_width: int
    dropout_rate: float
    stochastic_depth_rate: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for number, (divisor, stride) in enumerate(_STEM, 1):
            x = scaled_gelu(x) if number > 1 else x
            features = self.group_width // divisor
            x = standardized_conv(features, 3, stride, name=f"stem_conv{number}")(x)
        for at in positions(self.stage_depths, self.stochastic_depth_rate):
            groups = _GROUPS_PER_STAGE[at.stage]
            width = groups * self.group_width
            layers = (
                (width, 1),
                (width, 3, at.stride, groups),
                (width, 3, 1, groups),
                (2 * width, 1),
            )
            block = Block(at, layers, scaled_gelu, se_ratio=0.5, pool_shortcut=True, name=at.name)
            x = block(x, train)
        x = scaled_gelu(standardized_conv(2 * x.shape[-1], 1, name="final_conv")(x))
        return classify(x, self.num_classes, self.dropout_rate, train)


@models.register("nfnet")
def nfnet(
    data: DataSpec,
    *,
    variant: Literal["F0", "F1", "F2", "F3", "F4", "F5", "F6"] = "F0",
    stage_depths: StageDepths | None = None,
    group_width: GroupWidth = 128,
    dropout_rate: BelowOne = 0.0,
    stochastic_depth_rate: BelowOne = 0.0,
) -> nn.Module:
    """NFNet. `stage_depths` replaces the variant's, and every width scales with `group_width`."""
    data.require("nfnet", "images")
    depths = stage_depths or tuple(depth * (int(variant[1]) + 1) for depth in _F0_DEPTHS)
    return NFNet(data.num_outputs, depths, group_width, dropout_rate, stochastic_depth_rate)
