"""Scion: Frank-Wolfe steps in a ball whose norm depends on the tensor's role."""

import math

import jax
import jax.numpy as jnp
import optax

from benchharness.hyperparameters.bounds import BelowOne, NonNegative, PositiveInt
from benchharness.optimizers.core.matrices import is_matrix, norms, per_stack, zero_stack
from benchharness.optimizers.core.rates import Rate
from benchharness.optimizers.orthogonal.newton_schulz import STANDARD, orthogonalized
from benchharness.params.paths import Tree
from benchharness.params.patterns import Mask
from benchharness.params.roles import TensorRole
from benchharness.registry import optimizers


@optimizers.register("scion", traceable=True)
def scion(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    momentum: BelowOne = 0.9,
    radius: NonNegative = 50.0,
    head_radius: NonNegative = 3000.0,
    newton_schulz_steps: PositiveInt = 5,
    weight_decay: NonNegative = 1.0,
) -> optax.GradientTransformation:
    """Steps towards the boundary of a norm ball that is chosen by role (Pethick et al. 2025).

    Args:
        learning_rate: A number or an optax schedule. The authors' nanoGPT uses 3.6e-4.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        momentum: Decay rate of the momentum. The authors' `momentum` is 1 minus this.
        radius: The radius for input and hidden kernels, and for vectors.
        head_radius: The radius for the output layer and embeddings.
        newton_schulz_steps: Iterations that orthogonalize the momentum.
        weight_decay: Decoupled weight decay. 1 is Scion, and 0 is unconstrained Scion.

    Example:
        >>> optimizer = bh.registry.optimizers.get("scion")(3.6e-4)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """

    def extreme_point(role: TensorRole, mean: jax.Array) -> jax.Array:
        if not is_matrix(role):
            return radius * mean / (norms(mean) / math.sqrt(role.fan_in * role.fan_out) + 1e-8)
        if role.role in ("head", "embedding"):
            width = role.fan_in if role.role == "head" else role.fan_out
            return head_radius / width * jnp.sign(mean)
        orthogonal = orthogonalized(mean, (STANDARD,) * newton_schulz_steps)
        return radius * _spectral_factor(role) * orthogonal

    def update(role: TensorRole, grad: jax.Array, mean: jax.Array, _: jax.Array) -> Tree:
        mean = momentum * mean + (1 - momentum) * grad
        return extreme_point(role, mean), mean

    return optax.chain(
        per_stack(zero_stack, update),
        optax.add_decayed_weights(weight_decay, decay_mask),
        optax.scale_by_learning_rate(learning_rate),
    )


def _spectral_factor(kernel: TensorRole) -> float:
    factor = math.sqrt(kernel.fan_out / (kernel.fan_in * math.prod(kernel.window)))
    return max(1, factor) if kernel.role == "input" and not kernel.window else factor
