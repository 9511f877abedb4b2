"""The gradient of one step: loss scaling, accumulation and sharpness-aware minimization."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchharness.params.paths import Tree
from benchharness.training.step.state import LossScale

INITIAL_LOSS_SCALE = 2.0**15
_MAX_LOSS_SCALE = 2.0**24
_STEPS_TO_DOUBLE_SCALE = 2000


class Gradient(NamedTuple):
    cost: jax.Array
    grads: Tree
    model_state: Tree


def differentiate(
    objective: Callable[[Tree], tuple[jax.Array, Tree]], params: Tree, loss_scale: LossScale | None
) -> Gradient:
    """With a loss scale, small gradients survive float16 on their way back."""
    cost, backward, model_state = jax.vjp(objective, params, has_aux=True)
    if loss_scale is None:
        return Gradient(cost, backward(jnp.ones_like(cost))[0], model_state)
    grads = optax.tree.scale(1 / loss_scale.scale, backward(loss_scale.scale)[0])
    return Gradient(cost, grads, model_state)


def adjusted(loss_scale: LossScale, finite: jax.Array) -> LossScale:
    """Halves the scale after an overflow, and doubles it after a long run without one."""
    finite_steps = jnp.where(finite, loss_scale.finite_steps + 1, 0)
    grow = finite_steps == _STEPS_TO_DOUBLE_SCALE
    factor = jnp.where(finite, jnp.where(grow, 2.0, 1.0), 0.5)
    scale = jnp.clip(loss_scale.scale * factor, 1, _MAX_LOSS_SCALE)
    return LossScale(scale, jnp.where(grow, 0, finite_steps))


def accumulate(
    of_part: Callable[[Tree, Tree, Tree], tuple[Gradient, jax.Array]],
    params: Tree,
    model_state: Tree,
    num_parts: int,
    unroll: bool,
) -> Gradient:
    """The mean of the parts' gradients by their weights, which equals that of one large batch."""
    if num_parts == 1:
        return of_part(params, model_state, 0)[0]

    def add(carry: Tree, part: jax.Array) -> tuple[Tree, jax.Array]:
        sums, model_state = carry
        gradient, weight = of_part(params, model_state, part)
        sums = optax.tree.add_scale(sums, weight, (gradient.cost, gradient.grads))
        return (sums, gradient.model_state), weight

    zeros = jnp.zeros(()), optax.tree.zeros_like(params)
    (sums, model_state), weights = jax.lax.scan(
        add, (zeros, model_state), jnp.arange(num_parts), unroll=unroll
    )
    cost, grads = optax.tree.scale(1 / jnp.where(weights.sum() > 0, weights.sum(), 1), sums)
    return Gradient(cost, grads, model_state)


def sharpness_aware(at: Callable[[Tree], Gradient], params: Tree, rho: float) -> Gradient:
    """The gradient a distance `rho` uphill (Foret et al. 2021), with the cost and state of here."""
    here = at(params)
    length = rho / jnp.maximum(optax.tree.norm(here.grads), 1e-12)
    return here._replace(grads=at(optax.tree.add_scale(params, length, here.grads)).grads)
