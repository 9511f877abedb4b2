"""Convolutions without pooling, then one dense layer."""

import flax.linen as nn
import jax

from benchharness.datasets.core.dataset import DataSpec
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.models.parts.layers import Activation, activation, require_shape
from benchharness.registry import models


class SimpleCNN(nn.Module):
    input_shape: tuple[int, ...]
    num_outputs: int
    num_filters: tuple[int, ...]
    kernel_sizes: tuple[int, ...]
    activation_function: Activation

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        require_shape(x, self.input_shape, "simple_cnn")
        for filters, size in zip(self.num_filters, self.kernel_sizes, strict=True):
            x = activation(self.activation_function)(nn.Conv(filters, (size, size))(x))
        return nn.Dense(self.num_outputs)(x.reshape(len(x), -1))


@models.register("simple_cnn", suggests={"l2_decay_factor": 5e-4, "lr_hparams.base_lr": 0.001})
def simple_cnn(
    data: DataSpec,
    *,
    num_filters: tuple[PositiveInt, ...] = (20, 10),
    kernel_sizes: tuple[PositiveInt, ...] = (3, 3),
    activation_function: Activation = "relu",
) -> nn.Module:
    """Stride-1 convolutions that keep the image's size, then one dense layer."""
    data.require("simple_cnn", "images")
    if len(num_filters) != len(kernel_sizes):
        raise InputError(
            f"num_filters has {len(num_filters)} layers, but kernel_sizes has {len(kernel_sizes)}."
        )
    return SimpleCNN(
        data.input_shape, data.num_outputs, num_filters, kernel_sizes, activation_function
    )
