"""The programs of a pack. Each acts on a group of lanes, along the first axis of its arrays."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchharness.datasets.core.splits import Batch
from benchharness.hyperparameters.config import Choice
from benchharness.params.paths import Tree
from benchharness.runtime import compiler, devices
from benchharness.runtime.jaxprs import uses
from benchharness.training.evaluation.evaluator import Evaluator, measure_batch
from benchharness.training.evaluation.readings import no_costs, read_state
from benchharness.training.initial_state import state_template
from benchharness.training.setup import TrialSetup
from benchharness.training.step.state import TrainState
from benchharness.training.step.update import StepSpec
from benchharness.training.steppers.compiled import StepArguments, argument_shapes, take_steps
from benchharness.training.steppers.feed import data_shapes
from benchharness.training.workload.description import Workload

LANES_IN_A_GROUP = 8
"""On a CPU. It does not follow the number of cores, so that neither can a lane's rounding."""


class Programs:
    """Building one compiles them all, so that no trial's times include that.

    Attributes:
        num_groups, group_width: Together they have room for `width` lanes.
        steps: `(states, data, arguments, stops, were_reported) -> states`.
        readings: `states ->` each lane's `read_state`.
        measure: By split, `(params, model_state, step, is_due, stored, counts) -> (sums, rows)`.
        spread: `state -> states`, with it in every lane.
        put: `(states, state, lane) -> states`.
    """

    def __init__(self, setup: TrialSetup, width: int) -> None:
        self.num_groups = 1 if has_accelerator() else -(-width // LANES_IN_A_GROUP)
        self.group_width = width = -(-width // self.num_groups)

        def lanes(tree: Tree) -> Tree:
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((width, *x.shape), x.dtype, sharding=whole), tree
            )

        workload, whole = setup.workload, devices.replicated()
        state, options = state_template(setup), workload.compiler_options
        states, numbers, flags = lanes((state, np.int32(0), np.bool_(False)))
        at_once = _runs_lanes_at_once(setup)
        self.steps = compiler.Program(
            _steps, setup.step_spec, at_once, donate_argnums=0, compiler_options=options
        ).compile(states, data_shapes(workload), lanes(argument_shapes(setup)), numbers, flags)
        measure = compiler.Program(
            _measure, workload, setup.config.metrics, at_once, compiler_options=options
        )
        self.measure = {
            split: measure.compile(states.params, states.model_state, numbers, flags, *shapes)
            for split, shapes in Evaluator.of(setup).batch_shapes.items()
        }
        self.readings = compiler.Program(_readings).compile(states)
        self.spread = compiler.Program(_spread, width).compile(state)
        self.put = compiler.Program(_put, donate_argnums=0).compile(states, state, np.int32(0))


def state_of_lane(states: TrainState, lane: int, was_reported: bool) -> TrainState:
    return compiler.Program(_take)(states, np.int32(lane), np.bool_(was_reported))


def has_accelerator() -> bool:
    return devices.platform() != "cpu"


def _runs_lanes_at_once(setup: TrialSetup) -> bool:
    """A CPU gains nothing by `vmap`, and in turn, a lane that has ended costs nothing.

    Under `vmap`, both branches of a `cond` run: Shampoo would find its roots at every step.
    """
    if not has_accelerator():
        return False
    shapes = state_template(setup), data_shapes(setup.workload), argument_shapes(setup), 1
    with jax.set_mesh(devices.mesh()):
        traced = jax.make_jaxpr(functools.partial(take_steps, setup.step_spec))(*shapes)
    return not uses(traced.jaxpr, "cond")


def _each_lane(at_once: bool, function: Callable[..., Tree], *lanes: Tree) -> Tree:
    if at_once:
        return jax.vmap(function)(*lanes)
    return jax.lax.map(lambda lane: function(*lane), lanes)


def _steps(spec: StepSpec, at_once: bool, states: TrainState, data: Batch, *lanes: Tree) -> Tree:
    def lane(state: TrainState, arguments: StepArguments, stop: Any, was_reported: Any) -> Tree:
        return take_steps(spec, _cleared(state, was_reported), data, arguments, stop)

    return _each_lane(at_once, lane, states, *lanes)


def _measure(workload: Workload, metrics: Choice, at_once: bool, *arguments: Tree) -> Tree:
    *lanes, stored, counts = arguments

    def lane(params: Tree, model_state: Tree, step: jax.Array, is_due: jax.Array) -> Tree:
        @jax.jit  # So that it is traced once.
        def measure() -> Tree:
            measured = measure_batch(workload, metrics, params, model_state, step, stored, counts)
            return measured.sums, measured.rows

        return jax.lax.cond(is_due, measure, lambda: optax.tree.zeros_like(measure.eval_shape()))

    return _each_lane(at_once, lane, *lanes)


def _readings(states: TrainState) -> jax.Array:
    return jax.vmap(read_state)(states)


def _cleared(state: TrainState, was_reported: jax.Array) -> TrainState:
    costs = no_costs()
    costs |= {k: jnp.where(was_reported, v, getattr(state.tally, k)) for k, v in costs.items()}
    return dataclasses.replace(state, tally=dataclasses.replace(state.tally, **costs))


def _spread(width: int, state: TrainState) -> TrainState:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (width, *x.shape)), state)


def _put(states: TrainState, state: TrainState, lane: jax.Array) -> TrainState:
    return jax.tree.map(lambda all_lanes, own: all_lanes.at[lane].set(own), states, state)


def _take(states: TrainState, lane: jax.Array, was_reported: jax.Array) -> TrainState:
    return _cleared(jax.tree.map(lambda all_lanes: all_lanes[lane], states), was_reported)
