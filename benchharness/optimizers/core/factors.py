"""Each tensor's factors for the rate, epsilon and weight decay, as a parameterization sets them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchharness.optimizers.core.extra_args import refusing
from benchharness.optimizers.core.protocol import Optimizer, as_optimizer
from benchharness.params.paths import Tree, map_with_path


class Factors(NamedTuple):
    """`first_step` multiplies the first update, if that follows another rule than later ones."""

    rate: float = 1.0
    epsilon: float = 1.0
    weight_decay: float = 1.0
    first_step: float = 1.0


class FirstStepState(NamedTuple):
    has_stepped: jax.Array
    inner: optax.OptState


def with_factors(inner: Optimizer, factors: Mapping[str, Factors]) -> Optimizer:
    """Applies `epsilon` and `first_step`. The other two are applied by parameter groups."""
    if any(own.epsilon != 1 for own in factors.values()):
        inner = _with_gradients_scaled(inner, {p: 1 / own.epsilon for p, own in factors.items()})
    if any(own.first_step != 1 for own in factors.values()):
        inner = _with_first_step_scaled(inner, {p: own.first_step for p, own in factors.items()})
    return inner


def _with_gradients_scaled(inner: Optimizer, scales: Mapping[str, float]) -> Optimizer:
    """For an optimizer that normalizes the gradient, this equals dividing its epsilon.

    It needs no hparam's name, and also covers an epsilon under a root and initial accumulators.
    """

    def update(grads: Tree, state: optax.OptState, params: Tree = None, **extra: Tree) -> Tree:
        extra = refusing(extra, ("value_fn", "obj_fn", "grad_fn"), "muP's scaling of epsilon.")
        return inner.update(_times(scales, grads), state, params, **extra)

    def precondition(state: optax.OptState, params: Tree, vector: Tree) -> Tree:
        assert inner.precondition
        roots = {path: math.sqrt(scale) for path, scale in scales.items()}
        return _times(roots, inner.precondition(state, params, vector))

    return as_optimizer(
        Optimizer(inner.init, update),
        eval_params=inner.eval_params,
        precondition=inner.precondition and precondition,
    )


def _with_first_step_scaled(inner: Optimizer, scales: Mapping[str, float]) -> Optimizer:
    def init(params: Tree) -> FirstStepState:
        return FirstStepState(jnp.bool(False), inner.init(params))

    def update(grads: Tree, state: Tree, params: Tree = None, **extra: Tree) -> Tree:
        updates, own = inner.update(grads, state.inner, params, **extra)
        updates = optax.tree.where(state.has_stepped, updates, _times(scales, updates))
        return updates, FirstStepState(jnp.bool(True), own)

    def precondition(state: Tree, params: Tree, vector: Tree) -> Tree:
        assert inner.precondition
        return inner.precondition(state.inner, params, vector)

    return as_optimizer(Optimizer(init, update), precondition=inner.precondition and precondition)


def _times(scales: Mapping[str, float], tree: Tree) -> Tree:
    return map_with_path(lambda path, x: x if scales[path] == 1 else scales[path] * x, tree)
