"""He, Glorot and LeCun initialization."""

from typing import Literal

import jax

from benchharness.hyperparameters.bounds import Positive
from benchharness.initializers.context import InitContext
from benchharness.initializers.kernels import redraw_kernels
from benchharness.params.paths import Tree
from benchharness.params.roles import is_convolution, matrix_shape
from benchharness.registry import initializers


@initializers.register("variance_scaling")
def variance_scaling(
    params: Tree,
    context: InitContext,
    *,
    init_scale: Positive = 2.0,
    init_mode: Literal["fan_in", "fan_out", "fan_avg"] = "fan_in",
    init_distribution: Literal["truncated_normal", "normal", "uniform"] = "truncated_normal",
) -> Tree:
    """Draws each kernel with variance `init_scale` over its fan. The defaults are He's."""
    sample = jax.nn.initializers.variance_scaling(init_scale, init_mode, init_distribution)

    def draw(path: str, kernel: jax.Array, key: jax.Array) -> jax.Array:
        # A convolution keeps its shape, since its window counts in both fans.
        shape = kernel.shape if is_convolution(path, kernel) else matrix_shape(path, kernel)
        return sample(key, shape)

    return redraw_kernels(params, context.key, draw)
