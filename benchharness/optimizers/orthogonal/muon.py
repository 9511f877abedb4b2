"""Muon and NorMuon, which orthogonalize the momentum of hidden kernels."""

import functools
import math
from collections.abc import Collection
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchharness.hyperparameters.bounds import BelowOne, NonNegative, Positive, PositiveInt
from benchharness.hyperparameters.schema import Role
from benchharness.optimizers.core.matrices import (
    is_matrix,
    norms,
    per_stack,
    with_adam_for_the_rest,
    zero_stack,
)
from benchharness.optimizers.core.rates import Rate, decay_after, scaled
from benchharness.optimizers.core.roles import role_finder
from benchharness.optimizers.orthogonal.newton_schulz import STANDARD, orthogonalized, polar_express
from benchharness.params.paths import Tree
from benchharness.params.patterns import Mask
from benchharness.params.roles import TensorRole
from benchharness.registry import optimizers

ADAM_ROLES: tuple[Role, ...] = ("embedding", "head")

_ADAM_RMS = 0.2
"""The typical root mean square of AdamW's steps (Liu et al. 2025)."""


@optimizers.register("muon", traceable=True)
def muon(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    momentum: BelowOne = 0.95,
    nesterov: bool = True,
    newton_schulz_steps: PositiveInt = 5,
    adam_lr_ratio: NonNegative = 0.1,
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.95,
    epsilon: NonNegative = 1e-10,
    weight_decay: NonNegative = 0.0,
    adam_weight_decay: NonNegative | None = None,
    adam_roles: tuple[Role, ...] = ADAM_ROLES,
    coefficients: Literal["standard", "polar_express"] = "standard",
    scaling: Literal["aspect", "rms"] = "aspect",
    bias_correction: bool = False,
) -> optax.GradientTransformation:
    """Muon (Jordan et al. 2024), with AdamW for embeddings, the output layer and vectors.

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        momentum: Decay rate of the momentum.
        nesterov: Whether to use Nesterov momentum.
        newton_schulz_steps: Iterations that orthogonalize the momentum.
        adam_lr_ratio: AdamW's learning rate, as a multiple of Muon's.
        beta1: Decay rate of AdamW's first moment.
        beta2: Decay rate of AdamW's second moment.
        epsilon: Added to AdamW's denominator, and with `bias_correction` to Muon's too.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.
        adam_weight_decay: AdamW's weight decay, if it differs from `weight_decay`.
        adam_roles: The roles of the matrices that AdamW updates. It always updates vectors.
        coefficients: Those of the Newton-Schulz steps: `standard` or `polar_express`.
        scaling: The step's factor: sqrt(max(1, fan-out / fan-in)) for `aspect`, and
            0.2 sqrt(max(fan-in, fan-out)) for `rms`, which suits AdamW's learning rates.
        bias_correction: Whether to correct the Nesterov momentum as optax does. The author's
            program does not.

    Example:
        >>> optimizer = bh.registry.optimizers.get("muon")(0.02)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
    is_standard, steps = coefficients == "standard", newton_schulz_steps
    quintics = (STANDARD,) * steps if is_standard else polar_express(steps)

    def uncorrected(role: TensorRole, grad: jax.Array, mean: jax.Array, _: jax.Array) -> Tree:
        direction, mean = _momentum(grad, mean, momentum, nesterov)
        return shape_factor(role, scaling) * orthogonalized(direction, quintics), mean

    if bias_correction:
        step = _on_matrices(
            optax.contrib.muon(
                learning_rate,
                ns_coeffs=STANDARD if is_standard else quintics,
                ns_steps=steps,
                beta=momentum,
                eps=epsilon,
                nesterov=nesterov,
                muon_weight_dimension_numbers=_last_two_axes,
                consistent_rms=_ADAM_RMS if scaling == "rms" else None,
            )
        )
    else:
        step = optax.chain(
            per_stack(zero_stack, uncorrected), optax.scale_by_learning_rate(learning_rate)
        )
    hidden = optax.chain(step, decay_after(learning_rate, weight_decay, decay_mask))
    adam_rate = scaled(learning_rate, adam_lr_ratio)
    adam_decay = weight_decay if adam_weight_decay is None else adam_weight_decay
    rest = optax.adamw(adam_rate, beta1, beta2, epsilon, weight_decay=adam_decay, mask=decay_mask)
    return with_adam_for_the_rest("muon", hidden, rest, functools.partial(_is_hidden, adam_roles))


class NorMuonState(NamedTuple):
    """`nu` has one entry for each output of each matrix."""

    mu: jax.Array
    nu: jax.Array


@optimizers.register("normuon", traceable=True)
def normuon(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    momentum: BelowOne = 0.95,
    beta2: BelowOne = 0.95,
    newton_schulz_steps: PositiveInt = 5,
    epsilon: Positive = 1e-10,
    weight_decay: NonNegative = 0.0,
    adam_lr_ratio: NonNegative = 0.1,
    adam_beta1: BelowOne = 0.9,
    adam_beta2: BelowOne = 0.95,
    adam_weight_decay: NonNegative | None = None,
    adam_roles: tuple[Role, ...] = ADAM_ROLES,
) -> optax.GradientTransformation:
    """Muon with a second moment for each output unit (Li et al. 2025).

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        momentum: Decay rate of the Nesterov momentum.
        beta2: Decay rate of the second moment of the orthogonalized momentum.
        newton_schulz_steps: Iterations that orthogonalize the momentum.
        epsilon: Added to the denominators of both NorMuon and AdamW.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.
        adam_lr_ratio: AdamW's learning rate, as a multiple of NorMuon's.
        adam_beta1: Decay rate of AdamW's first moment.
        adam_beta2: Decay rate of AdamW's second moment.
        adam_weight_decay: AdamW's weight decay, if it differs from `weight_decay`.
        adam_roles: The roles of the matrices that AdamW updates. It always updates vectors.

    Example:
        >>> optimizer = bh.registry.optimizers.get("normuon")(0.02)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """

    def init(role: TensorRole) -> NorMuonState:
        return NorMuonState(zero_stack(role), zero_stack(role)[:, :1])

    def update(role: TensorRole, grad: jax.Array, state: NorMuonState, _: jax.Array) -> Tree:
        direction, mu = _momentum(grad, state.mu, momentum, nesterov=True)
        orthogonal = orthogonalized(direction, (STANDARD,) * newton_schulz_steps)
        nu = beta2 * state.nu + (1 - beta2) * jnp.mean(orthogonal**2, axis=-2, keepdims=True)
        step = orthogonal / (jnp.sqrt(nu) + epsilon)
        step *= norms(orthogonal) / (norms(step) + epsilon)
        return shape_factor(role, "aspect") * step, NorMuonState(mu, nu)

    hidden = optax.chain(
        per_stack(init, update),
        optax.add_decayed_weights(weight_decay, decay_mask),
        optax.scale_by_learning_rate(learning_rate),
    )
    adam_rate = scaled(learning_rate, adam_lr_ratio)
    adam_decay = weight_decay if adam_weight_decay is None else adam_weight_decay
    rest = optax.adamw(
        adam_rate, adam_beta1, adam_beta2, epsilon, weight_decay=adam_decay, mask=decay_mask
    )
    is_hidden = functools.partial(_is_hidden, adam_roles)
    return with_adam_for_the_rest("normuon", hidden, rest, is_hidden)


def _is_hidden(adam_roles: Collection[Role], tensor: TensorRole) -> bool:
    return is_matrix(tensor) and tensor.role not in adam_roles


def _momentum(
    grad: jax.Array, mean: jax.Array, decay: float, nesterov: bool
) -> tuple[jax.Array, jax.Array]:
    """The direction to orthogonalize, and the new moving average."""
    mean = decay * mean + (1 - decay) * grad
    return (decay * mean + (1 - decay) * grad if nesterov else mean), mean


def shape_factor(tensor: TensorRole, scaling: str) -> float:
    if scaling == "rms":
        return _ADAM_RMS * math.sqrt(max(tensor.fan_in, tensor.fan_out))
    return math.sqrt(max(1, tensor.fan_out / tensor.fan_in))


def _last_two_axes(matrices: Tree) -> Tree:
    return jax.tree.map(
        lambda m: optax.contrib.MuonDimensionNumbers(m.ndim - 2, m.ndim - 1), matrices
    )


def _on_matrices(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Wraps `inner` so that it sees each kernel as (fan-in, fan-out), or as a stack of those."""
    roles_of = role_finder()

    def flatten(tree: Tree) -> Tree:
        matrices = roles_of(tree).map(TensorRole.to_matrices, tree)
        return jax.tree.map(lambda stack: stack[0] if len(stack) == 1 else stack, matrices)

    def update(grads: Tree, state: optax.OptState, params: Tree = None) -> Tree:
        updates, state = inner.update(flatten(grads), state, flatten(params))
        return roles_of(grads).map(TensorRole.from_matrices, updates), state

    return optax.GradientTransformation(lambda params: inner.init(flatten(params)), update)
