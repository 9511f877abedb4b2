"""The variables to evaluate, which for a schedule-free optimizer are not the trained ones."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchharness.datasets.core.splits import Batch
from benchharness.params.paths import Tree
from benchharness.runtime import compiler, devices
from benchharness.training.step.keys import Purpose, key_for
from benchharness.training.step.state import TrainState
from benchharness.training.step.update import build_optimizer
from benchharness.training.workload.description import Workload

_STATISTICS_BATCHES = 10


def evaluated_variables(workload: Workload, state: TrainState) -> tuple[Tree, Tree]:
    """The parameters that the optimizer asks to evaluate, with BatchNorm statistics that match."""
    floats = workload.floats

    def eval_params(state: TrainState, floats: compiler.Floats) -> Tree:
        optimizer: Any = build_optimizer(workload, floats, state.tally.learning_rate)
        return optimizer.eval_params(state.optimizer_state, state.params)

    def compile_if_offered() -> Any:
        offered = build_optimizer(workload, floats, 1.0).eval_params is not None
        return workload.compile(eval_params, bare, floats) if offered else None

    bare = dataclasses.replace(state, tally=dataclasses.replace(state.tally, layer_norms={}))
    executable = workload.shared(("eval params", workload.optimizer_key), compile_if_offered)
    if executable is None or int(state.step) == 0:
        return state.params, state.model_state
    params = executable(bare, floats)
    if "batch_stats" not in state.model_state or "train" not in workload.dataset.splits:
        return params, state.model_state
    return params, state.model_state | {"batch_stats": _statistics(workload, params, state)}


def _statistics(workload: Workload, params: Tree, state: TrainState) -> Tree:
    """The mean BatchNorm statistics of the first training batches under `params`."""

    def add_batch(
        total: Tree, params: Tree, model_state: Tree, step: Any, stored: Batch, seed: Any, n: Any
    ) -> Tree:
        inputs = workload.prepare_for_training(stored, seed, n)["inputs"]
        key, live = key_for(Purpose.DROPOUT, seed, n, 0), model_state["batch_stats"]

        def updated(start: float) -> Tree:
            before = model_state | {"batch_stats": optax.tree.full_like(live, start)}
            return workload.network.apply(params, before, inputs, step, key)[1]["batch_stats"]

        # An update is new = m old + (1 - m) value. Two starts give the value, whatever m is.
        def solve(from_zero: jax.Array, from_one: jax.Array, old: jax.Array) -> jax.Array:
            rate = 1 - (from_one - from_zero)
            return jnp.where(rate > 1e-6, from_zero / rate, old)

        values = jax.tree.map(solve, updated(0), updated(1), live)
        return jax.tree.map(lambda t, v: jnp.where(n == 0, v, t + (v - t) / (n + 1)), total, values)

    mean = state.model_state["batch_stats"]
    rows = devices.own_rows(workload.config.training.batch_size)
    for number in range(_STATISTICS_BATCHES):
        stored = devices.from_own_rows(workload.read_training_batch(number, rows))
        variables = params, state.model_state, state.step
        arguments = mean, *variables, stored, workload.seed, np.int32(number)
        mean = workload.run_shared("statistics", add_batch, *arguments)
    return mean
