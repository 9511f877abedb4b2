"""BatchNorm statistics for parameters that are not the trained ones, as with schedule-free."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchharness.datasets.core.splits import Batch
from benchharness.params.paths import Tree
from benchharness.runtime import compiler, devices
from benchharness.training.setup import TrialSetup
from benchharness.training.step import batches
from benchharness.training.step.keys import Purpose, key_for
from benchharness.training.step.state import TrainState
from benchharness.training.workload.description import Workload

_STATISTICS_BATCHES = 10


def with_statistics(setup: TrialSetup, state: TrainState, params: Tree) -> tuple[Tree, Tree]:
    """`params`, and a model state whose BatchNorm statistics match them."""
    options = setup.workload.compiler_options
    if "batch_stats" not in state.model_state or "train" not in setup.dataset.splits:
        return params, state.model_state
    add_batch = compiler.Program(_add_statistics, setup.workload, compiler_options=options)
    mean = state.model_state["batch_stats"]
    rows = devices.own_rows(setup.config.training.batch_size)
    for number in range(_STATISTICS_BATCHES):
        stored = devices.from_own_rows(batches.read_batch(setup.workload, setup.seed, number, rows))
        moved = dataclasses.replace(state, params=params, optimizer_state=None)
        mean = add_batch(mean, moved, stored, setup.seed, np.int32(number))
    return params, state.model_state | {"batch_stats": mean}


def _add_statistics(
    workload: Workload, mean: Tree, state: TrainState, stored: Batch, seed: Any, n: Any
) -> Tree:
    """The running `mean` of BatchNorm's statistics, after training batch number `n`."""
    inputs = batches.augmented(workload, stored, seed, n)["inputs"]
    key, live = key_for(Purpose.DROPOUT, seed, n, 0), state.model_state["batch_stats"]

    def updated(start: float) -> Tree:
        before = state.model_state | {"batch_stats": optax.tree.full_like(live, start)}
        _, after = workload.network.apply(state.params, before, inputs, state.step, key)
        return after["batch_stats"]

    # An update is new = m old + (1 - m) value. Two starts give the value, whatever m is.
    def solve(from_zero: jax.Array, from_one: jax.Array, old: jax.Array) -> jax.Array:
        rate = 1 - (from_one - from_zero)
        return jnp.where(rate > 1e-6, from_zero / rate, old)

    values = jax.tree.map(solve, updated(0), updated(1), live)
    return jax.tree.map(lambda m, v: jnp.where(n == 0, v, m + (v - m) / (n + 1)), mean, values)
