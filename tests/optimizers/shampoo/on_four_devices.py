"""Run by test_devices.py with four virtual devices. Prints what it measured as JSON."""

import json
import re
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from benchharness.runtime.devices import MESH_AXIS
from benchharness.training.step.state import from_arrays, to_arrays, with_shardings
from tests.optimizers.support import flat, plain, random_gradients, random_tree

SHAPES = {"a": (24, 24), "b": (16, 8)}  # 11 blocks of 8x8, so 22 roots.
COMMON = {"block_size": 8, "best_effort_shape_interpretation": False}
SHAMPOO = COMMON | {
    "matrix_epsilon": 1e-3,
    "start_preconditioning_step": 1,
    "preconditioning_compute_steps": 2,
}
SETTINGS = {
    "eigh": ("distributed_shampoo", SHAMPOO),
    "sharded": ("distributed_shampoo", SHAMPOO | {"shard_optimizer_states": True}),
    "newton": ("distributed_shampoo", SHAMPOO | {"root_method": "newton"}),
    "soap": ("soap", COMMON | {"variant": "blocked", "precondition_frequency": 2}),
}


def is_stack(leaf):
    return leaf.shape[1:] == (8, 8)


def count_decompositions(program):
    """The trips of the loops that call LAPACK's eigensolver, in the program of one device."""
    bodies = dict(re.findall(r"^(%\S+) [^\n]*\{\n(.*?)^\}", program, re.MULTILINE | re.DOTALL))
    loops = re.findall(r'body=(%[\w.-]+).*"known_trip_count":\{"n":"(\d+)"', program)
    return sum(int(trips) for body, trips in loops if "syevd" in bodies[body])


def measure(name, hparams, num_devices):
    devices = jax.devices()[:num_devices]
    mesh = jax.make_mesh((num_devices,), (MESH_AXIS,), (AxisType.Auto,), devices=devices)
    params, gradients = jax.device_put(
        (random_tree(0, SHAPES), random_gradients(5, SHAPES)), NamedSharding(mesh, PartitionSpec())
    )
    optimizer = plain(name, **hparams)
    with jax.set_mesh(mesh):
        state = jax.jit(optimizer.init, keep_unused=True)(params)
        update = jax.jit(optimizer.update).lower(gradients[0], state, params).compile()
        for grads in gradients:
            updates, state = update(grads, state, params)
    stacks = [leaf for leaf in jax.tree.leaves(state) if is_stack(leaf)]
    stored = to_arrays(state)
    restored = from_arrays(with_shardings(state), stored)
    return {
        "updates": flat(updates).tolist(),
        "roots": count_decompositions(update.as_text()),
        "matrices_held": sum(len(stack.addressable_shards[0].data) for stack in stacks),
        "matrices_stored": sum(len(leaf) for leaf in jax.tree.leaves(stored) if is_stack(leaf)),
        "restores_exactly": np.array_equal(flat(restored), flat(state)),
    }


if __name__ == "__main__":
    print(json.dumps(measure(*SETTINGS[sys.argv[1]], int(sys.argv[2]))))
