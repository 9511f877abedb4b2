"""`cautious`, `cautious_weight_decay` and `hyperball`, which alter the update of any optimizer.

An update is what is added to the parameters, so it includes the learning rate and its minus sign.
"""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import optax

from benchharness.errors import InputError
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.optimizers.core.matrices import is_matrix, norms
from benchharness.optimizers.core.protocol import Optimizer, as_optimizer
from benchharness.params.paths import Tree, by_path
from benchharness.params.patterns import matching
from benchharness.params.roles import Roles, TensorRole


def modifiers_in_use(training: TrainingHparams) -> list[str]:
    names = "cautious", "cautious_weight_decay", "hyperball"
    return [name for name in names if getattr(training, name)]


def cautious(role: TensorRole, grad: jax.Array, update: jax.Array) -> jax.Array:
    """Keeps the entries that descend, divided by their share of the layer (Liang et al. 2024)."""
    updates = role.to_matrices(update)
    # Signs, since the product of two small numbers could round to 0.
    kept = jnp.sign(updates) * jnp.sign(role.to_matrices(grad)) < 0
    share = jnp.mean(kept, axis=(1, 2), keepdims=True, dtype=jnp.float32)
    return role.from_matrices(jnp.where(kept, updates / share, 0))


def cautious_decay(param: jax.Array, update: jax.Array, decay: jax.Array) -> jax.Array:
    """Keeps the decay except where the update moves away from 0 (Chen et al. 2025)."""
    return jnp.where(jnp.sign(update) * jnp.sign(param) <= 0, decay, 0)


def hyperball(role: TensorRole, param: jax.Array, update: jax.Array, rate: Tree) -> jax.Array:
    """Moves each layer by `rate` times its norm, and then back to the sphere that it was on."""
    weights, updates = role.to_matrices(param), role.to_matrices(update)
    moved = weights + rate * norms(weights) * _unit(updates)
    change = norms(weights) * _unit(moved) - weights
    return role.from_matrices(jnp.where(norms(updates) > 0, change, 0))


def modified_update(
    training: TrainingHparams,
    roles: Roles,
    params: Tree,
    grads: Tree,
    updates: Tree,
    decays: Tree,
    rate: Tree,
) -> Tree:
    """Applies the modifiers in use to an optimizer's update, which is `updates + decays`."""

    def modify(role: TensorRole, param: Tree, grad: Tree, update: Tree, decay: Tree) -> jax.Array:
        if training.cautious_weight_decay:
            decay = cautious_decay(param, update, decay)
        if training.cautious:
            update = cautious(role, grad, update)
        if training.hyperball and _is_on_sphere(role):
            return hyperball(role, param, update, rate).astype(param.dtype)
        return (update + decay).astype(param.dtype)

    return roles.map(modify, params, grads, updates, decays)


def modified(
    inner: Optimizer,
    undecayed: Optimizer | None,
    rate: Tree,
    training: TrainingHparams,
    roles: Roles,
) -> Optimizer:
    """Wraps `inner` in the modifiers, which have no state.

    `undecayed` is `inner` without weight decay, if the two must be told apart. The decay is the
    difference between their updates, so it keeps the form that the optimizer gives it.
    """
    if inner.eval_params:
        raise InputError(
            f"{modifiers_in_use(training)[0]} cannot be used with an optimizer that is evaluated "
            "at other parameters than it trains, such as a schedule-free one: altering its "
            "updates would corrupt its average."
        )

    def update(grads: Tree, state: optax.OptState, params: Tree = None, **extra: Tree) -> Tree:
        whole, new_state = inner.update(grads, state, params, **extra)
        updates = undecayed.update(grads, state, params, **extra)[0] if undecayed else whole
        decays = optax.tree.sub(whole, updates)
        return modified_update(training, roles, params, grads, updates, decays, rate), new_state

    is_linear = not (training.cautious or training.hyperball)
    return as_optimizer(
        Optimizer(inner.init, update), precondition=inner.precondition if is_linear else None
    )


def paths_on_spheres(training: TrainingHparams, roles: Roles) -> Collection[str]:
    """The trained tensors whose norms `hyperball` fixes."""
    if not training.hyperball:
        return ()
    frozen = matching(training.frozen_params, roles, "frozen_params")
    paths = [path for path, role in roles.items() if _is_on_sphere(role) and path not in frozen]
    if not paths:
        raise InputError(
            "hyperball acts on matrices with the role hidden, and this model trains none. "
            "(benchharness params lists the roles)"
        )
    return paths


def check_start(params: Tree, training: TrainingHparams, roles: Roles) -> None:
    """Refuses a layer of norm 0 under `hyperball`."""
    for path in paths_on_spheres(training, roles):
        layers = roles[path].to_matrices(by_path(params)[path])
        if not layers.any(axis=(1, 2)).all():
            raise InputError(
                f"hyperball keeps the norm of each hidden matrix, so {path}, which starts at zero, "
                "would never move. Use an initializer that redraws it, such as variance_scaling."
            )


def _is_on_sphere(tensor: TensorRole) -> bool:
    return tensor.role == "hidden" and is_matrix(tensor)


def _unit(stack: jax.Array) -> jax.Array:
    return jnp.where(norms(stack) > 0, stack / norms(stack), 0)
