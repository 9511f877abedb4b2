"""Building blocks for optimizers that treat kernels and embeddings as matrices."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchharness.optimizers.core.protocol import Optimizer, as_optimizer
from benchharness.optimizers.core.roles import role_finder
from benchharness.params.paths import Tree
from benchharness.params.roles import PRODUCT_ROLES, TensorRole

StackUpdate = Callable[[TensorRole, jax.Array, Tree, jax.Array], tuple[jax.Array, Tree]]
"""`(role, gradient, state, count) -> (step, state)`, where `count` is 0 at the first step."""


class StacksState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    tensors: Tree


def is_matrix(tensor: TensorRole) -> bool:
    return tensor.role in (*PRODUCT_ROLES, "embedding") and len(tensor.layer_shape) > 1


def zero_stack(tensor: TensorRole) -> jax.Array:
    return jnp.zeros((tensor.stack, tensor.fan_in, tensor.fan_out), jnp.float32)


def norms(stack: jax.Array) -> jax.Array:
    """The Frobenius norm of each matrix, in a shape that broadcasts against the stack."""
    return jnp.linalg.norm(stack, axis=(-2, -1), keepdims=True)


def per_stack(
    init_one: Callable[[TensorRole], Tree], update_one: StackUpdate
) -> optax.GradientTransformation:
    """Applies a rule to each tensor alone, as float32 in the shape (stack, fan-in, fan-out)."""
    roles_of = role_finder()

    def init(params: Tree) -> StacksState:
        tensors = roles_of(params).map(lambda role, _: init_one(role), params)
        return StacksState(jnp.zeros((), jnp.int32), tensors)

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, StacksState]:
        def step(role: TensorRole, grad: jax.Array, own: Tree) -> tuple[jax.Array, Tree]:
            stack = role.to_matrices(jnp.asarray(grad, jnp.float32))
            steps, own = update_one(role, stack, own, state.count)
            return role.from_matrices(steps).astype(grad.dtype), own

        pairs = roles_of(grads).map(step, grads, state.tensors)
        steps = jax.tree.map(lambda _, pair: pair[0], grads, pairs)
        tensors = jax.tree.map(lambda _, pair: pair[1], grads, pairs)
        return steps, StacksState(optax.safe_increment(state.count), tensors)

    return optax.GradientTransformation(init, update)


def with_adam_for_the_rest(
    name: str,
    main: optax.GradientTransformation,
    adam: optax.GradientTransformation,
    is_main: Callable[[TensorRole], bool] = is_matrix,
) -> Optimizer:
    """Gives the tensors that `is_main` selects to `main`, in a group called `name`."""
    roles_of = role_finder()

    def group(tensor: TensorRole) -> str:
        return name if is_main(tensor) else "adam"

    def group_names(params: Tree) -> dict[str, str]:
        return {path: group(role) for path, role in roles_of(params).items()}

    def labels(params: Tree) -> Tree:
        return roles_of(params).map(lambda role, _: group(role), params)

    optimizer = as_optimizer(optax.partition({name: main, "adam": adam}, labels))
    optimizer.group_names = group_names
    return optimizer
