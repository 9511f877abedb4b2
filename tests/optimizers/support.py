"""Small problems and comparisons for the optimizers' tests."""

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from benchharness import registry
from benchharness.hyperparameters.building import build_hparams
from benchharness.hyperparameters.config import read_config
from benchharness.optimizers.core.assembly import assemble
from benchharness.params.names import roles_from_names
from benchharness.training.workload.traced_hparams import follows_run_length

SHAPES = {
    "Dense_0": {"kernel": (5, 4), "bias": (4,)},
    "Dense_1": {"kernel": (4, 3), "bias": (3,)},
}


def random_tree(seed, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: np.asarray(rng.normal(size=shape), np.float32),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def random_gradients(count, shapes=SHAPES):
    return [random_tree(100 + step, shapes) for step in range(count)]


def plain(name, rate=0.1, **hparams):
    return registry.optimizers.get(name)(rate, **hparams)


def assembled(params, rate=0.1, **overrides):
    config = read_config(build_hparams(hparam_overrides={"l2_decay_factor": None, **overrides}))
    choice = config.optimizer
    choice = choice.replace(num_steps=100) if follows_run_length(choice) else choice
    return assemble(choice, rate, config.training, roles_from_names(params))


def run(optimizer, params, gradients):
    """The parameters and the state after one step with each gradient."""

    @jax.jit
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = jax.jit(optimizer.init)(params)
    for grads in gradients:
        params, state = step(params, state, grads)
    return jax.device_get(params), state


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(np.float64)


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(flat(actual), flat(expected), rtol=tolerance, atol=tolerance)


def dense_preconditioner(optimizer, state, params):
    """The matrix of `optimizer.precondition`, over the flattened parameters."""
    vector, unflatten = ravel_pytree(params)

    def apply(v):
        return ravel_pytree(optimizer.precondition(state, params, unflatten(v)))[0]

    return np.float64(jax.jit(jax.vmap(apply))(np.eye(len(vector), dtype=np.float32)))
