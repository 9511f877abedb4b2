"""The deep autoencoder on which second-order methods are usually compared."""

import math

import flax.linen as nn
import jax

from benchharness.datasets.core.dataset import DataSpec
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import Sizes
from benchharness.models.parts.layers import Activation, activation
from benchharness.registry import models


class Autoencoder(nn.Module):
    encoder: tuple[int, ...]
    activation_function: Activation

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = x.reshape(len(x), -1)
        decoder = (*self.encoder[-2::-1], x.shape[-1])
        for half in (self.encoder, decoder):
            for width in half[:-1]:
                x = activation(self.activation_function)(nn.Dense(width)(x))
            x = nn.Dense(half[-1])(x)
        return x


@models.register("autoencoder", suggests={"optimizer": "adam", "lr_hparams.base_lr": 1e-3})
def autoencoder(
    data: DataSpec,
    *,
    hid_sizes: Sizes = (1000, 500, 250, 30),
    activation_function: Activation = "relu",
) -> nn.Module:
    """A dense encoder of widths `hid_sizes`, ending in a linear code, and a mirrored decoder."""
    data.require("autoencoder", "features")
    if data.target_kind == "classes" or math.prod(data.input_shape) != data.num_outputs:
        raise InputError(
            "the model autoencoder needs targets that are the inputs, as in mnist_autoencoder, but "
            f"this dataset has {data.num_outputs} {data.target_kind} for inputs of shape "
            f"{data.input_shape}."
        )
    return Autoencoder(hid_sizes, activation_function)
