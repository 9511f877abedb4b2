"""ResNet-50 without normalization layers (Brock et al. 2021)."""

import flax.linen as nn
import jax

from benchharness.datasets.core.dataset import DataSpec
from benchharness.hyperparameters.bounds import BelowOne, PositiveInt, Sizes
from benchharness.models.parts.pooling import max_pool
from benchharness.models.vision.normalizer_free import (
    Block,
    positions,
    scaled_relu,
    standardized_conv,
)
from benchharness.models.vision.residual_parts import classify
from benchharness.models.vision.resnet import BLOCKS_PER_STAGE, Depth, branch_layers
from benchharness.registry import models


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
