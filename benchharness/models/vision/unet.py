"""The U-Net (Ronneberger et al. 2015) of fastMRI's baseline and of AlgoPerf."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.datasets.core.dataset import DataSpec
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import BelowOne, PositiveInt
from benchharness.models.parts.layers import ChannelDropout
from benchharness.registry import models


def _normalize_and_activate(x_BxHxWxC: jax.Array) -> jax.Array:
    norm = nn.InstanceNorm(epsilon=1e-5, use_bias=False, use_scale=False)
    return nn.leaky_relu(norm(x_BxHxWxC), 0.2)


class ConvBlock(nn.Module):
    channels: int
    dropout_rate: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        dropout = ChannelDropout(self.dropout_rate, deterministic=not train)
        for _ in range(2):
            x = dropout(_normalize_and_activate(nn.Conv(self.channels, (3, 3), use_bias=False)(x)))
        return x


class UNet(nn.Module):
    num_outputs: int
    num_filters: int
    num_levels: int
    dropout_rate: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        skips = []
        for level in range(self.num_levels):
            skips.append(ConvBlock(self.num_filters * 2**level, self.dropout_rate)(x, train))
            x = nn.avg_pool(skips[-1], (2, 2), (2, 2))
        x = ConvBlock(2 * x.shape[-1], self.dropout_rate)(x, train)
        for skip in reversed(skips):
            _, height, width, channels = skip.shape
            x = nn.ConvTranspose(channels, (2, 2), (2, 2), use_bias=False)(x)
            # Pooling dropped the last row or column of an odd size.
            odd = (0, 0), (0, height % 2), (0, width % 2), (0, 0)
            x = jnp.pad(_normalize_and_activate(x), odd, "reflect")
            x = ConvBlock(channels, self.dropout_rate)(jnp.concatenate([x, skip], -1), train)
        return nn.Conv(self.num_outputs, (1, 1), name="head")(x)


@models.register("unet", suggests={"optimizer": "adam", "lr_hparams.base_lr": 1e-3})
def unet(
    data: DataSpec,
    *,
    num_filters: PositiveInt = 32,
    num_levels: PositiveInt = 4,
    dropout_rate: BelowOne = 0.0,
) -> nn.Module:
    """A U-Net, from an image to one of the same size. The defaults are AlgoPerf's.

    Args:
        num_filters: The channels at full resolution. Each level doubles them.
        num_levels: How many times the image is halved.
        dropout_rate: Drops whole channels.
    """
    data.require("unet", "images")
    size = data.input_shape[:2]
    if data.output_shape[:-1] != size:
        raise InputError(
            f"the model unet needs an output for each of the {size} pixels, but this dataset has "
            f"outputs of shape {data.output_shape}."
        )
    # Instance norm would turn a single pixel into 0.
    if min(size) >> num_levels < 2:
        raise InputError(
            f"num_levels is {num_levels}, which leaves under 2 by 2 pixels of an image of {size}."
        )
    return UNet(data.num_outputs, num_filters, num_levels, dropout_rate)
