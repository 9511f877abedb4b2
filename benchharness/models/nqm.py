"""The noisy quadratic model (Zhang et al. 2019)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.datasets.core.dataset import DataSpec
from benchharness.errors import InputError
from benchharness.registry import models


class NoisyQuadratic(nn.Module):
    """With targets of 0, half the squared output is (w'Hw + |noise|^2)/2 + w' H^(1/2) noise."""

    @nn.compact
    def __call__(self, noise: jax.Array, train: bool) -> jax.Array:
        weights = self.param("weights", nn.initializers.ones, noise.shape[1:])
        return weights / jnp.sqrt(jnp.arange(1, len(weights) + 1)) + noise


@models.register("nqm", suggests={"optimizer": "sgd"})
def nqm(data: DataSpec) -> nn.Module:
    """The noisy quadratic: Hessian H = diag(1/i), gradient noise H / batch size, weights from 1."""
    if data.target_kind != "values" or data.input_shape != data.output_shape:
        raise InputError(
            "the model nqm takes vectors of noise, as in nqm_noise, but this dataset has "
            f"{data.input_kind} of shape {data.input_shape} with {data.target_kind} as targets."
        )
    return NoisyQuadratic()
