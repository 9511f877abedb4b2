"""DenseNet-BC (Huang et al. 2017)."""

import functools
from collections.abc import Callable
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.datasets.core.dataset import DataSpec
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import BelowOne, PositiveInt, Sizes
from benchharness.models.parts.layers import BatchNorm
from benchharness.models.vision.residual_parts import classify, conv, stem_pool
from benchharness.registry import models

_GROWTH_AND_BLOCKS = {
    121: (32, (6, 12, 24, 16)),
    161: (48, (6, 12, 36, 24)),
    169: (32, (6, 12, 32, 32)),
}


class DenseLayer(nn.Module):
    growth_rate: int
    norm: Callable[..., nn.Module]
    dropout_rate: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y = conv(4 * self.growth_rate, 1, name="conv1")(nn.relu(self.norm(name="norm1")(x)))
        y = conv(self.growth_rate, 3, name="conv2")(nn.relu(self.norm(name="norm2")(y)))
        y = nn.Dropout(self.dropout_rate, deterministic=not train)(y)
        return jnp.concatenate([x, y], axis=-1)


class DenseNet(nn.Module):
    num_classes: int
    growth_rate: int
    layers_per_block: tuple[int, ...]
    dropout_rate: float
    virtual_batch_size: int | None

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        _check_size(x.shape[1:], len(self.layers_per_block))  # eval_image_size may differ.
        norm = functools.partial(BatchNorm, train, self.virtual_batch_size)
        x = conv(2 * self.growth_rate, 7, 2, name="stem_conv")(x)
        x = stem_pool(nn.relu(norm(name="stem_norm")(x)))
        for block, num_layers in enumerate(self.layers_per_block, 1):
            for layer in range(1, num_layers + 1):
                name = f"block{block}_layer{layer}"
                x = DenseLayer(self.growth_rate, norm, self.dropout_rate, name=name)(x, train)
            if block < len(self.layers_per_block):
                x = nn.relu(norm(name=f"transition{block}_norm")(x))
                x = conv(x.shape[-1] // 2, 1, name=f"transition{block}_conv")(x)
                x = nn.avg_pool(x, (2, 2), (2, 2))
        return classify(nn.relu(norm(name="final_norm")(x)), self.num_classes, 0.0, train)


@models.register("densenet", suggests={"l2_decay_factor": 1e-4})
def densenet(
    data: DataSpec,
    *,
    num_layers: Literal[121, 161, 169] = 121,
    growth_rate: PositiveInt | None = None,
    stage_depths: Sizes | None = None,
    dropout_rate: BelowOne = 0.0,
    virtual_batch_size: PositiveInt | None = None,
) -> nn.Module:
    """DenseNet-BC. `growth_rate` and `stage_depths` override the values implied by `num_layers`."""
    data.require("densenet", "images")
    usual_growth, usual_depths = _GROWTH_AND_BLOCKS[num_layers]
    growth, depths = growth_rate or usual_growth, stage_depths or usual_depths
    _check_size(data.input_shape, len(depths))
    return DenseNet(data.num_outputs, growth, depths, dropout_rate, virtual_batch_size)


def _check_size(shape: tuple[int, ...], num_blocks: int) -> None:
    side = 2 ** (num_blocks + 1) - 3  # The stem halves twice rounding up; transitions round down.
    if min(shape[:2]) < side:
        raise InputError(f"densenet needs images of at least {side}x{side}, not {shape}.")
