"""Orthogonal (Saxe et al. 2014) and delta-orthogonal (Xiao et al. 2018) initialization."""

import jax
import jax.numpy as jnp

from benchharness.hyperparameters.bounds import Positive
from benchharness.initializers.context import InitContext
from benchharness.initializers.kernels import redraw_kernels
from benchharness.params.paths import Tree
from benchharness.params.roles import is_convolution, matrix_shape
from benchharness.registry import initializers


@initializers.register("orthogonal")
def orthogonal(params: Tree, context: InitContext, *, init_gain: Positive = 1.0) -> Tree:
    """Makes each kernel `init_gain` times orthogonal; a convolution is 0 but for its centre."""
    sample = jax.nn.initializers.orthogonal(init_gain)

    def draw(path: str, kernel: jax.Array, key: jax.Array) -> jax.Array:
        if not is_convolution(path, kernel):
            return sample(key, matrix_shape(path, kernel))
        # JAX's own delta_orthogonal refuses layers with more inputs than outputs.
        centre = tuple((side - 1) // 2 for side in kernel.shape[:-2])
        return jnp.zeros_like(kernel).at[centre].set(sample(key, kernel.shape[-2:]))

    return redraw_kernels(params, context.key, draw)
