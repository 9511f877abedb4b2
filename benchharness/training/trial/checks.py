"""The start-up check of `train` and of studies: finds what would make a trial fail."""

import jax

from benchharness.errors import InputError
from benchharness.optimizers.core.role_rates import check_ratios
from benchharness.training.setup import TrialSetup
from benchharness.training.steppers.protocol import stepper_for
from benchharness.training.trial.memory import (
    check_examples_fit,
    check_fits_by_shapes,
    warn_of_unsharded_state,
)
from benchharness.training.trial.timetable import Timetable
from benchharness.training.workload.roles import check_roles_are_clear, warn_of_doubts


def check_trial(setup: TrialSetup, is_begun: bool = False) -> None:
    """Checks the schedule, the model, the optimizer and the step. It traces, and never compiles."""
    _ = setup.rates
    check_examples_fit(setup)
    try:
        if not is_begun:  # A trial cannot change its param_roles once it has begun.
            check_roles_are_clear(setup.workload.model_roles, setup.config)
        if setup.num_steps and (faults := setup.workload.scaling.faults):
            raise InputError(faults[0])
        warn_of_doubts(setup.workload.model_roles, setup.config)
        check_ratios(setup.config.training, setup.workload.roles)
        warn_of_unsharded_state(setup)
        check_fits_by_shapes(setup)
        if setup.num_steps:
            Timetable(setup.num_steps, setup.options)
            stepper_for(setup).check()
    except jax.errors.ConcretizationTypeError as error:
        raise InputError(
            "a component uses a traced value, such as the learning rate, as a Python number: "
            + " ".join(str(error).splitlines()[:3])
        ) from error
