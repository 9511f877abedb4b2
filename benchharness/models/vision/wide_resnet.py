"""The wide residual network (Zagoruyko and Komodakis 2016)."""

import flax.linen as nn
import jax

from benchharness.datasets.core.dataset import DataSpec
from benchharness.hyperparameters.bounds import BelowOne, PositiveInt
from benchharness.models.parts import layers
from benchharness.models.vision.residual_parts import classify, conv
from benchharness.registry import models


class WideResNet(nn.Module):
    num_classes: int
    blocks_per_group: int
    channel_multiplier: int
    normalizer: layers.Normalizer
    activation_function: layers.Activation
    dropout_rate: float
    virtual_batch_size: int | None

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = conv(16, 3, name="stem")(x)
        for group, base_width in enumerate((16, 32, 64)):
            width = base_width * self.channel_multiplier
            for block in range(self.blocks_per_group):
                stride = 2 if group and not block else 1
                x = self._block(x, width, stride, f"group{group}_block{block}", train)
        return classify(self._activated(x, train), self.num_classes, 0.0, train)

    def _block(self, x: jax.Array, width: int, stride: int, name: str, train: bool) -> jax.Array:
        """A method, which `remat` can recompute. A submodule would rename the parameters."""
        y = self._activated(x, train)
        if x.shape[-1] != width:
            x = conv(width, 1, stride, name=f"{name}_projection")(y)
        y = self._activated(conv(width, 3, stride, name=f"{name}_conv0")(y), train)
        y = nn.Dropout(self.dropout_rate, deterministic=not train)(y)
        return x + conv(width, 3, name=f"{name}_conv1")(y)

    @nn.nowrap
    def _activated(self, x: jax.Array, train: bool) -> jax.Array:
        normalize = layers.normalizer(self.normalizer, train, self.virtual_batch_size)
        return layers.activation(self.activation_function)(normalize(x))


@models.register("wide_resnet", suggests={"l2_decay_factor": 5e-4})
def wide_resnet(
    data: DataSpec,
    *,
    blocks_per_group: PositiveInt = 3,
    channel_multiplier: PositiveInt = 2,
    normalizer: layers.Normalizer = "batch_norm",
    activation_function: layers.Activation = "relu",
    dropout_rate: BelowOne = 0.0,
    virtual_batch_size: PositiveInt | None = None,
) -> nn.Module:
    """A wide ResNet. `blocks_per_group` 4 and `channel_multiplier` 10 give WRN-28-10."""
    data.require("wide_resnet", "images")
    return WideResNet(
        data.num_outputs,
        blocks_per_group,
        channel_multiplier,
        normalizer,
        activation_function,
        dropout_rate,
        virtual_batch_size,
    )
