"""MetaInit (Dauphin and Schoenholz 2019), which needs no real data."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from benchharness.datasets.core.dataset import DataSpec
from benchharness.datasets.core.splits import Batch
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import BelowOne, Count, Positive, PositiveInt
from benchharness.initializers.context import InitContext
from benchharness.params.layers import restacked, unstacked
from benchharness.params.paths import Tree
from benchharness.registry import initializers


@initializers.register("meta_init")
def meta_init(
    params: Tree,
    context: InitContext,
    *,
    meta_learning_rate: Positive = 0.1,
    meta_steps: Count = 50,
    meta_batch_size: PositiveInt = 8,
    meta_momentum: BelowOne = 0.5,
    epsilon: Positive = 1e-5,
) -> Tree:
    """Tunes the kernels' norms so that a gradient step changes the gradient little.

    Args:
        params: The model's initial parameters.
        context: The model, its data and a random key.
        meta_learning_rate: The step size of sign descent on each norm.
        meta_steps: The number of such steps.
        meta_batch_size: The number of random examples in each step.
        meta_momentum: The momentum of that descent.
        epsilon: Keeps the denominator of the gradient quotient away from 0.
    """
    if context.data.input_kind not in ("features", "tokens"):
        raise InputError(
            f"meta_init draws random features or tokens, but this dataset has "
            f"{context.data.input_kind}. Use lsuv, which works on a real batch."
        )
    context = context.for_tree(params)
    real = context.batch(0)
    if context.data.target_kind == "sequences" or not all(
        hasattr(real[name], "shape") for name in ("inputs", "targets")
    ):
        raise InputError(
            "meta_init draws one random array of inputs and one of targets, but this dataset has "
            "dicts or sequences. Use lsuv, which works on a real batch."
        )
    like = {
        name: jax.ShapeDtypeStruct((meta_batch_size, *real[name].shape[1:]), real[name].dtype)
        for name in ("inputs", "targets", "weights")
    }

    def new_velocity(velocity: jax.Array, tensor: jax.Array, grad: jax.Array) -> jax.Array:
        slope = jnp.nan_to_num(jnp.vdot(tensor, grad))
        return meta_momentum * velocity - meta_learning_rate * jnp.sign(slope)

    @jax.jit
    def step(params: Tree, velocities: Tree, key: jax.Array) -> tuple[Tree, Tree, jax.Array]:
        batch = _random_batch(key, like, context.data)
        loss = functools.partial(_loss_without_l2, context, batch)
        quotient, grads = jax.value_and_grad(gradient_quotient)(params, loss, epsilon)
        velocities = jax.tree.map(new_velocity, velocities, params, grads)
        return jax.tree.map(_add_to_norm, params, velocities), velocities, quotient

    params = unstacked(params, context.roles)
    velocities = jax.tree.map(lambda _: jnp.zeros((), jnp.float32), params)
    # A Python loop: on CPU, the gradient of a convolution is far slower inside a compiled one.
    for index in range(meta_steps):
        key = jax.random.fold_in(context.key, index)
        params, velocities, quotient = step(params, velocities, key)
        context.record(step=index, loss=float(quotient))
    return restacked(params, context.roles)


def gradient_quotient(params: Tree, loss: Callable[[Tree], jax.Array], epsilon: float) -> jax.Array:
    """The mean over coordinates of |(g - Hg) / (g + epsilon sign(g)) - 1|."""
    # Reverse mode twice, which also works for layers with a custom_vjp.
    grads, times_hessian = jax.vjp(jax.grad(loss), params)

    def summed(g: jax.Array, hg: jax.Array) -> jax.Array:
        return jnp.abs((g - hg) / (g + jnp.where(g < 0, -epsilon, epsilon)) - 1).sum()

    total = optax.tree.sum(jax.tree.map(summed, grads, *times_hessian(grads)))
    return total / optax.tree.size(params)


def _loss_without_l2(context: InitContext, batch: Batch, params: Tree) -> jax.Array:
    """The objective without L2, found by subtracting the objective of a zero-weight batch.

    L2's gradient hardly changes along a step, so including it would favour a dead network.
    """
    params = restacked(params, context.roles)
    zero_weight = {**batch, "weights": jnp.zeros_like(batch["weights"])}
    return context.objective(params, batch) - context.objective(params, zero_weight)


def _add_to_norm(tensor: jax.Array, change: jax.Array) -> jax.Array:
    """Adds `change` to the norm of a tensor of rank 2 or more, and keeps its direction."""
    if tensor.ndim < 2:
        return tensor
    norm = jnp.sqrt(jnp.sum(tensor**2))
    # A negative norm would flip the tensor's sign, so such a step halves it instead.
    factor = jnp.where(norm + change > 0, 1 + change / norm, 0.5)
    return jnp.where(norm > 0, factor * tensor, tensor)


def _random_batch(key: jax.Array, like: dict[str, jax.ShapeDtypeStruct], data: DataSpec) -> Batch:
    input_key, target_key = jax.random.split(key)
    inputs, targets, weights = like["inputs"], like["targets"], like["weights"]
    if data.input_kind == "tokens":
        drawn = jax.random.randint(input_key, inputs.shape, 0, data.vocab_sizes[0])
    else:
        drawn = jax.random.normal(input_key, inputs.shape)
    return {
        "inputs": drawn,
        "targets": _random_targets(target_key, targets, data).astype(targets.dtype),
        "weights": jnp.ones(weights.shape, weights.dtype),
    }


def _random_targets(key: jax.Array, like: jax.ShapeDtypeStruct, data: DataSpec) -> jax.Array:
    if data.target_kind == "values":
        return jax.random.normal(key, like.shape)
    if data.target_kind == "binary":
        return jax.random.bernoulli(key, 0.5, like.shape)
    if jnp.issubdtype(like.dtype, jnp.integer):
        return jax.random.randint(key, like.shape, 0, data.num_outputs)
    labels = jax.random.randint(key, like.shape[:-1], 0, data.num_outputs)
    return jax.nn.one_hot(labels, data.num_outputs)
