"""Refuses a schedule that the optimizer would not follow."""

from typing import Any

import jax
import jax.extend.core
import numpy as np

from benchharness.errors import InputError
from benchharness.params.paths import Tree
from benchharness.runtime import devices
from benchharness.training.step.rates import Rates
from benchharness.training.step.state import TrainState
from benchharness.training.step.update import build_optimizer
from benchharness.training.workload.description import Workload


def check_follows_schedule(workload: Workload, rates: Rates, state: TrainState) -> None:
    """An optimizer that reads the rate only in `init` would not apply the rate that is logged."""
    optimizer = workload.config.optimizer
    if optimizer.component.is_built_in or rates.is_constant():
        return
    key = "reads rate", workload.optimizer_key
    if not workload.shared(key, lambda: _update_reads_rate(workload, state)):
        raise InputError(
            f"the update of the optimizer {optimizer.name} does not depend on learning_rate, so "
            f"the schedule {workload.config.schedule.name} would have no effect. Use the rate in "
            "`update`, without optax.inject_hyperparams, which keeps the first; or a constant rate."
        )


def _update_reads_rate(workload: Workload, state: TrainState) -> bool:
    def update(rate: Any, params: Tree, optimizer_state: Tree, floats: Tree, cost: Any) -> Tree:
        optimizer = build_optimizer(workload, floats, rate)
        return optimizer.update(params, optimizer_state, params, value=cost)

    one, floats = np.float32(1), workload.floats
    with jax.set_mesh(devices.mesh()):
        jaxpr = jax.make_jaxpr(update)(one, state.params, state.optimizer_state, floats, one).jaxpr
    affected = {jaxpr.invars[0]}

    def any_affected(atoms: list[Any]) -> bool:
        return any(isinstance(atom, jax.extend.core.Var) and atom in affected for atom in atoms)

    for equation in jaxpr.eqns:
        if any_affected(equation.invars):
            affected.update(equation.outvars)
    return any_affected(jaxpr.outvars)
