"""An optimizer that needs exactly twice the steps of SGD."""

import jax
import jax.numpy as jnp
import optax

import benchharness as bh


@bh.registry.optimizers.register("wasteful_sgd")
def wasteful_sgd(learning_rate):
    def update(gradients, count, params=None):
        rate = learning_rate * (count % 2)
        return jax.tree.map(lambda gradient: -rate * gradient, gradients), count + 1

    return optax.GradientTransformation(lambda params: jnp.zeros((), jnp.int32), update)
