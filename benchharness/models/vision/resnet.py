"""ResNet v1.5 (He et al. 2016, with the stride on the 3x3), and its pre-activation form."""

import functools
from collections.abc import Callable
from typing import Literal

import flax.linen as nn
import jax

from benchharness.datasets.core.dataset import DataSpec
from benchharness.hyperparameters.bounds import BelowOne, Positive, PositiveInt, Sizes
from benchharness.models.parts.layers import Activation, BatchNorm, activation
from benchharness.models.vision.residual_parts import (
    SqueezeExcite,
    classify,
    conv,
    stem_pool,
    stochastic_depth,
)
from benchharness.registry import models

Depth = Literal[18, 34, 50, 101, 152, 200]
BLOCKS_PER_STAGE = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}


def branch_layers(num_layers: int, width: int, stride: int) -> tuple[tuple[int, int, int], ...]:
    """The channels, kernel size and stride of each convolution in a block."""
    if num_layers < 50:
        return (width, 3, stride), (width, 3, 1)
    return (width, 1, 1), (width, 3, stride), (4 * width, 1, 1)


class Block(nn.Module):
    layers: tuple[tuple[int, int, int], ...]
    pre_activation: bool
    norm: Callable[..., nn.Module]
    activation: Callable[[jax.Array], jax.Array]
    se_ratio: float | None
    drop_rate: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        branch, projected = self._pre_activated(x) if self.pre_activation else self._plain(x)
        if self.se_ratio:
            branch = SqueezeExcite(self.se_ratio, self.activation, name="se")(branch)
        if branch.shape[-1] != x.shape[-1] or self._stride > 1:
            x = conv(branch.shape[-1], 1, self._stride, name="projection")(projected)
            x = x if self.pre_activation else self.norm(name="projection_norm")(x)
        x += stochastic_depth(branch, self.drop_rate, train)
        return x if self.pre_activation else self.activation(x)

    @property
    def _stride(self) -> int:
        return max(stride for _, _, stride in self.layers)

    @nn.nowrap
    def _plain(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the residual branch's output, and the input of a projection shortcut."""
        y = x
        for number, layer in enumerate(self.layers, 1):
            y = conv(*layer, name=f"conv{number}")(y)
            if number < len(self.layers):
                y = self.activation(self.norm(name=f"norm{number}")(y))
        # A last scale of 0 makes the block start as the identity (Goyal et al. 2017).
        return self.norm(scale_init=nn.initializers.zeros, name=f"norm{number}")(y), x

    @nn.nowrap
    def _pre_activated(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        activated = []
        for number, layer in enumerate(self.layers, 1):
            activated.append(self.activation(self.norm(name=f"norm{number}")(x)))
            x = conv(*layer, name=f"conv{number}")(activated[-1])
        return x, activated[0]


class ResNet(nn.Module):
    num_classes: int
    num_layers: int
    stage_depths: tuple[int, ...]
    num_filters: int
    pre_activation: bool
    small_stem: bool
    activation_function: Activation
    dropout_rate: float
    se_ratio: float | None
    stochastic_depth_rate: float
    batch_norm_momentum: float
    batch_norm_epsilon: float
    virtual_batch_size: int | None

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        act = activation(self.activation_function)
        norm = functools.partial(
            BatchNorm,
            train,
            self.virtual_batch_size,
            self.batch_norm_momentum,
            self.batch_norm_epsilon,
        )
        x = conv(self.num_filters, *((3, 1) if self.small_stem else (7, 2)), name="stem_conv")(x)
        if not self.pre_activation:
            x = act(norm(name="stem_norm")(x))
        if not self.small_stem:
            x = stem_pool(x)
        depths = self.stage_depths
        blocks = [(stage, block) for stage, depth in enumerate(depths) for block in range(depth)]
        for index, (stage, block) in enumerate(blocks):
            stride = 2 if stage and not block else 1
            x = Block(
                branch_layers(self.num_layers, self.num_filters * 2**stage, stride),
                self.pre_activation,
                norm,
                act,
                self.se_ratio,
                self.stochastic_depth_rate * index / len(blocks),
                name=f"stage{stage + 1}_block{block + 1}",
            )(x, train)
        if self.pre_activation:
            x = act(norm(name="final_norm")(x))
        return classify(x, self.num_classes, self.dropout_rate, train)


@models.register("resnet", suggests={"l2_decay_factor": 1e-4})
def resnet(
    data: DataSpec,
    *,
    num_layers: Depth = 50,
    stage_depths: Sizes | None = None,
    num_filters: PositiveInt = 64,
    block_type: Literal["post_activation", "pre_activation"] = "post_activation",
    stem: Literal["standard", "small"] = "standard",
    activation_function: Activation = "relu",
    dropout_rate: BelowOne = 0.0,
    se_ratio: Positive | None = None,
    stochastic_depth_rate: BelowOne = 0.0,
    batch_norm_momentum: BelowOne = 0.9,
    batch_norm_epsilon: Positive = 1e-5,
    virtual_batch_size: PositiveInt | None = None,
) -> nn.Module:
    """ResNet v1.5, as in torchvision. The `small` stem is one 3x3 convolution with stride 1."""
    data.require("resnet", "images")
    return ResNet(
        num_classes=data.num_outputs,
        num_layers=num_layers,
        stage_depths=stage_depths or BLOCKS_PER_STAGE[num_layers],
        num_filters=num_filters,
        pre_activation=block_type == "pre_activation",
        small_stem=stem == "small",
        activation_function=activation_function,
        dropout_rate=dropout_rate,
        se_ratio=se_ratio,
        stochastic_depth_rate=stochastic_depth_rate,
        batch_norm_momentum=batch_norm_momentum,
        batch_norm_epsilon=batch_norm_epsilon,
        virtual_batch_size=virtual_batch_size,
    )
