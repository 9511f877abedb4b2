"""The start-up check of `train` and of studies: finds what would make a trial fail."""

import jax
import jax.extend.core
import numpy as np

from benchharness.errors import InputError
from benchharness.params.paths import Tree
from benchharness.runtime import compiler, devices
from benchharness.training.setup import TrialSetup
from benchharness.training.step.update import StepSpec
from benchharness.training.trial.initial_state import state_template
from benchharness.training.trial.memory import check_fits_by_shapes
from benchharness.training.trial.stepper import step_program
from benchharness.training.trial.timetable import Timetable
from benchharness.training.workload.roles import warn_of_doubts


def check_trial(setup: TrialSetup) -> None:
    """Checks the schedule, the model, the optimizer and the step. It traces, and never compiles."""
    rates, optimizer = setup.rates, setup.config.optimizer
    try:
        warn_of_doubts(setup.workload.model_roles, setup.config)
        check_fits_by_shapes(setup)
        template = state_template(setup)
        if not setup.num_steps:
            return
        Timetable(setup.num_steps, setup.options)
        program, arguments = step_program(setup)
        program.check(*arguments)
    except jax.errors.ConcretizationTypeError as error:
        raise InputError(
            "a component uses a traced value, such as the learning rate, as a Python number: "
            + " ".join(str(error).splitlines()[:3])
        ) from error
    if optimizer.component.is_built_in or rates.is_constant():
        return
    shapes = template.params, template.optimizer_state, compiler.abstract(setup.floats)
    leaves, structure = jax.tree.flatten(shapes)
    if not compiler.cached(_update_reads_rate, setup.step_spec, structure, leaves):
        raise InputError(
            f"the update of the optimizer {optimizer.name} does not depend on learning_rate, so "
            f"the schedule {setup.config.schedule.name} would have no effect. Use the rate in "
            "`update`, without optax.inject_hyperparams, which keeps the first; or a constant rate."
        )


def _update_reads_rate(spec: StepSpec, structure: Tree, leaves: list[Tree]) -> bool:
    """An optimizer that reads the rate only in `init` would not apply the rate that is logged."""

    def update(rate: Tree, cost: Tree, params: Tree, state: Tree, floats: Tree) -> Tree:
        return spec.build_optimizer(floats, rate).update(params, state, params, value=cost)

    one = np.float32(1)
    with jax.set_mesh(devices.mesh()):
        jaxpr = jax.make_jaxpr(update)(one, one, *jax.tree.unflatten(structure, leaves)).jaxpr
    affected = {jaxpr.invars[0]}

    def any_affected(atoms: list[Tree]) -> bool:
        return any(isinstance(atom, jax.extend.core.Var) and atom in affected for atom in atoms)

    for equation in jaxpr.eqns:
        if any_affected(equation.invars):
            affected.update(equation.outvars)
    return any_affected(jaxpr.outvars)
