"""Stateless gradient clipping, applied before any optimizer."""

from collections.abc import Collection

import jax
import optax

from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.optimizers.protocol import Optimizer, as_optimizer, is_off
from benchharness.params.paths import Tree, map_with_path
from benchharness.params.patterns import matching
from benchharness.params.roles import head_kernel, is_kernel, matrix_shape


def clipped(
    inner: Optimizer, training: TrainingHparams, params: Tree, frozen: Collection[str]
) -> Optimizer:
    """Wraps `inner` in global-norm clipping followed by adaptive (unit-wise) clipping."""
    limit, ratio = training.grad_clip, training.adaptive_grad_clip
    exempt = {
        head_kernel(params),
        *matching(training.adaptive_grad_clip_exclude, params, "adaptive_grad_clip_exclude"),
    }
    if is_off(limit) and is_off(ratio):
        return inner

    def without_frozen(path: str, grad: jax.Array) -> jax.Array:
        return optax.tree.zeros_like(grad) if path in frozen else grad

    def clip_units(path: str, grad: jax.Array, param: jax.Array) -> jax.Array:
        if path in exempt:
            return grad
        if is_kernel(path, param):
            shape = matrix_shape(path, param)
        else:
            shape = (-1, param.shape[-1] if param.ndim >= 2 else 1)
        clip = optax.adaptive_grad_clip(ratio, axis=0)
        units, _ = clip.update(grad.reshape(shape), optax.EmptyState(), param.reshape(shape))
        return units.reshape(grad.shape)

    def update(grads: Tree, state: optax.OptState, params: Tree = None, **extra: Tree) -> Tree:
        if not is_off(limit):
            grads = map_with_path(without_frozen, grads)
            grads, _ = optax.clip_by_global_norm(limit).update(grads, optax.EmptyState())
        if not is_off(ratio):
            grads = map_with_path(clip_units, grads, params)
        return inner.update(grads, state, params, **extra)

    return as_optimizer(
        Optimizer(inner.init, update),
        eval_params=inner.eval_params,
        precondition=inner.precondition,
    )
