"""A multilayer perceptron."""

import flax.linen as nn
import jax

from benchharness.datasets.core.dataset import DataSpec
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import Positive, PositiveInt
from benchharness.models.parts.layers import Activation, activation, require_shape
from benchharness.registry import models


class FullyConnected(nn.Module):
    input_shape: tuple[int, ...]
    widths: tuple[int, ...]
    kernel_scales: tuple[float, ...]
    activation_function: Activation

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        require_shape(x, self.input_shape, "fully_connected")
        x = x.reshape(len(x), -1)
        for layer, (width, scale) in enumerate(zip(self.widths, self.kernel_scales, strict=True)):
            if layer:
                x = activation(self.activation_function)(x)
            kernel_init = nn.initializers.variance_scaling(scale, "fan_in", "truncated_normal")
            x = nn.Dense(width, kernel_init=kernel_init)(x)
        return x


@models.register("fully_connected", suggests={"l2_decay_factor": 5e-4})
def fully_connected(
    data: DataSpec,
    *,
    hid_sizes: tuple[PositiveInt, ...] = (20, 10),
    kernel_scales: tuple[Positive, ...] | None = None,
    activation_function: Activation = "relu",
) -> nn.Module:
    """An MLP. Each kernel starts with variance `kernel_scales` (1 by default) / fan-in."""
    data.require("fully_connected", "features")
    widths = (*hid_sizes, data.num_outputs)
    scales = (1.0,) * len(widths) if kernel_scales is None else kernel_scales
    if len(scales) != len(widths):
        raise InputError(
            f"kernel_scales needs {len(widths)} values, one for each of hid_sizes and one for the "
            f"output layer, not {len(scales)}."
        )
    return FullyConnected(data.input_shape, widths, scales, activation_function)
