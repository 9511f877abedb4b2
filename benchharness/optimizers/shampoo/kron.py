"""PSGD with a Kronecker-factored preconditioner Q^T Q, which is fitted to whiten the momentum."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.scipy.linalg import solve_triangular

from benchharness.hyperparameters.bounds import (
    BelowOne,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Steps,
)
from benchharness.optimizers.core.rates import Rate
from benchharness.optimizers.core.roles import layer_by_layer
from benchharness.optimizers.shampoo.statistics import in_float32
from benchharness.params.paths import Tree
from benchharness.params.patterns import Mask
from benchharness.registry import optimizers
from benchharness.runtime.cpu.lapack import use_one_lapack_thread

Factors = tuple[jax.Array, ...]
"""Q's factor for each axis of a tensor: an upper triangular matrix, or a diagonal as a vector."""

_ANNEALING_RATE = 0.001
_FITS_BETWEEN_BALANCING = 100
_MAX_STEP_RMS = 1.1
_FLOAT32 = np.finfo(np.float32)


class KronState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    key: jax.Array
    steps_since_fit: jax.Array
    num_fits: jax.Array
    factors: Tree


@optimizers.register("kron", traceable=True)
def kron(
    learning_rate: Rate,
    decay_mask: Mask = None,
    key: jax.Array | None = None,
    *,
    beta1: BelowOne = 0.9,
    weight_decay: NonNegative = 0.0,
    preconditioner_lr: BelowOne = 0.1,
    preconditioner_init_scale: Positive = 1.0,
    preconditioner_update_probability: Fraction = 0.03,
    update_prob_flat_start: Steps = 500,
    max_size_triangular: Count = 8192,
) -> optax.GradientTransformation:
    """Preconditioned SGD with Kronecker factors that whiten the momentum (Li 2018).

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        key: A JAX key for the random probes. The harness derives it from the trial's seed.
        beta1: Decay rate of the momentum.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.
        preconditioner_lr: The relative size of each update of the factors.
        preconditioner_init_scale: Q starts as this times the identity.
        preconditioner_update_probability: The final share of steps that update the factors.
        update_prob_flat_start: Steps before that share begins to fall from 1.
        max_size_triangular: A longer axis gets a diagonal factor.

    Example:
        >>> optimizer = bh.registry.optimizers.get("kron")(1e-3, weight_decay=0.1)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """

    def identities(tensor: jax.Array) -> Factors:
        shape = jnp.shape(tensor) or (1,)
        scale = jnp.float32(preconditioner_init_scale ** (1 / len(shape)))
        return tuple(
            scale * (jnp.eye(n) if len(shape) > 1 and 1 < n <= max_size_triangular else jnp.ones(n))
            for n in shape
        )

    def init(params: Tree) -> KronState:
        bits = jax.random.key_data(jax.random.key(0) if key is None else key)
        zero = jnp.zeros((), jnp.int32)
        return KronState(zero, bits, zero, zero, jax.tree.map(identities, params))

    def update(momenta: Tree, state: Tree, params: Tree = None) -> tuple[Tree, KronState]:
        use_one_lapack_thread()
        tensors = jax.tree.map(jnp.atleast_1d, in_float32(momenta))
        count, waited = optax.safe_increment(state.count), state.steps_since_fit + 1
        share = jnp.exp(-_ANNEALING_RATE * jnp.maximum(count - update_prob_flat_start, 0))
        is_due = waited >= 1 / jnp.maximum(share, preconditioner_update_probability)
        num_fits = state.num_fits + is_due
        next_key, probe_key = jax.random.split(state.key)

        def fit(tensor: jax.Array, factors: Factors) -> Factors:
            # Each tensor is fitted alone, so all can share a key. Their order then has no effect.
            probe = jax.random.normal(probe_key, tensor.shape, jnp.float32)
            factors = _balanced(factors, num_fits % _FITS_BETWEEN_BALANCING == 0)
            # With no gradient to whiten, Q would grow at every step until it overflowed.
            return _fitted(factors, tensor, probe, jnp.where(tensor.any(), preconditioner_lr, 0))

        factors = lax.cond(
            is_due, lambda: jax.tree.map(fit, tensors, state.factors), lambda: state.factors
        )
        steps = jax.tree.map(
            lambda like, tensor, q: _preconditioned(q, tensor).reshape(like.shape),
            momenta,
            tensors,
            factors,
        )
        state = KronState(count, next_key, jnp.where(is_due, 0, waited), num_fits, factors)
        return optax.tree.cast_like(steps, momenta), state

    return layer_by_layer(
        optax.chain(
            optax.ema(beta1),
            optax.GradientTransformation(init, update),
            optax.clip_by_block_rms(_MAX_STEP_RMS),
            optax.add_decayed_weights(weight_decay, decay_mask),
            optax.scale_by_learning_rate(learning_rate),
        )
    )


def _unfolded(tensor: jax.Array, axis: int) -> jax.Array:
    return jnp.moveaxis(tensor, axis, 0).reshape(tensor.shape[axis], -1)


def _along_axes(
    operation: Callable[[jax.Array, jax.Array], jax.Array], factors: Factors, tensor: jax.Array
) -> jax.Array:
    """Applies `operation(factor, matrix)` to the tensor unfolded along each axis in turn."""
    for axis, factor in enumerate(factors):
        shape = jnp.moveaxis(tensor, axis, 0).shape
        tensor = jnp.moveaxis(operation(factor, _unfolded(tensor, axis)).reshape(shape), 0, axis)
    return tensor


def _times(factor: jax.Array, matrix: jax.Array) -> jax.Array:
    return factor @ matrix if factor.ndim == 2 else factor[:, None] * matrix


def _inverse_transpose_times(factor: jax.Array, matrix: jax.Array) -> jax.Array:
    if factor.ndim == 2:
        return solve_triangular(factor, matrix, trans="T")
    return matrix / factor[:, None]


def _preconditioned(factors: Factors, tensor: jax.Array) -> jax.Array:
    return _along_axes(lambda q, matrix: _times(q.T, _times(q, matrix)), factors, tensor)


def _fitted(factors: Factors, tensor: jax.Array, probe: jax.Array, rate: jax.Array) -> Factors:
    """One relative gradient step on |Q tensor|^2 + |Q^-T probe|^2."""
    damped = tensor + np.sqrt(_FLOAT32.eps) * jnp.mean(jnp.abs(tensor)) * probe
    forward = _along_axes(_times, factors, damped)
    backward = _along_axes(_inverse_transpose_times, factors, probe)

    def step(axis: int, factor: jax.Array) -> jax.Array:
        a, b = _unfolded(forward, axis), _unfolded(backward, axis)
        if factor.ndim == 1:
            a, b = jnp.sum(a**2, axis=1), jnp.sum(b**2, axis=1)
            return factor - rate / (jnp.max(a + b) + _FLOAT32.tiny) * (a - b) * factor
        a, b = a @ a.T, b @ b.T
        return factor - rate / (_norm_estimate(a + b) + _FLOAT32.tiny) * jnp.triu(a - b) @ factor

    return tuple(step(axis, factor) for axis, factor in enumerate(factors))


def _norm_estimate(symmetric: jax.Array) -> jax.Array:
    """A lower bound of the spectral norm, by power iteration from the longest column."""
    largest = jnp.max(jnp.abs(symmetric))
    unit = symmetric / largest
    vector = unit @ unit[:, jnp.argmax(jnp.sum(unit**2, axis=0))]
    estimate = largest * jnp.linalg.norm(unit @ vector) / jnp.linalg.norm(vector)
    return jnp.where(largest > 0, estimate, 0)


def _balanced(factors: Factors, is_due: jax.Array) -> Factors:
    """Gives the factors equal largest entries, which keeps Q and prevents a slow overflow."""
    sizes = jnp.stack([jnp.max(jnp.abs(factor)) for factor in factors])
    scales = jnp.where(is_due, jnp.exp(jnp.mean(jnp.log(sizes))) / sizes, 1)
    return tuple(scale * factor for scale, factor in zip(scales, factors, strict=True))
