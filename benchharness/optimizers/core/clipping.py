"""Stateless gradient clipping, applied before any optimizer."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import optax

from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.optimizers.core.protocol import Optimizer, as_optimizer, is_off
from benchharness.params.paths import Tree, map_with_path
from benchharness.params.patterns import matching
from benchharness.params.roles import Roles


def clipped(
    inner: Optimizer, training: TrainingHparams, roles: Roles, frozen: Collection[str]
) -> Optimizer:
    """Wraps `inner` in global-norm clipping followed by adaptive (unit-wise) clipping."""
    limit, ratio = training.grad_clip, training.adaptive_grad_clip
    exempt = matching(training.adaptive_grad_clip_exclude, roles, "adaptive_grad_clip_exclude")
    if is_off(limit) and is_off(ratio):
        return inner

    def without_frozen(path: str, grad: jax.Array) -> jax.Array:
        return optax.tree.zeros_like(grad) if path in frozen else grad

    def clip_units(path: str, grad: jax.Array, param: jax.Array) -> jax.Array:
        role = roles[path]
        if path in exempt or role.role == "head":
            return grad
        if role.is_kernel:
            arrange, restore, shape = role.to_matrices, role.from_matrices, (-1, role.fan_out)
        else:
            arrange, restore = role.to_layers, role.from_layers
            shape = (-1, role.layer_shape[-1] if len(role.layer_shape) > 1 else 1)
        # Units are columns. The layers of a stack are set side by side.
        grad, param = (jnp.hstack([w.reshape(shape) for w in arrange(t)]) for t in (grad, param))
        units, _ = optax.adaptive_grad_clip(ratio, axis=0).update(grad, optax.EmptyState(), param)
        return restore(jnp.stack(jnp.hsplit(units, role.stack)))

    def clip(grads: Tree, params: Tree) -> Tree:
        if not is_off(limit):
            grads = map_with_path(without_frozen, grads)
            grads, _ = optax.clip_by_global_norm(limit).update(grads, optax.EmptyState())
        if not is_off(ratio):
            grads = map_with_path(clip_units, grads, params)
        return grads

    def update(grads: Tree, state: optax.OptState, params: Tree = None, **extra: Tree) -> Tree:
        # SAM steps along the gradient from `grad_fn`. A line search needs `grad` unclipped.
        if grad_fn := extra.get("grad_fn"):
            extra["grad_fn"] = lambda at, index=0: clip(grad_fn(at, index), params)
        return inner.update(clip(grads, params), state, params, **extra)

    return as_optimizer(
        Optimizer(inner.init, update),
        eval_params=inner.eval_params,
        precondition=inner.precondition,
    )
