"""The learning rate of every step of a swapped optimizer."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from benchharness import registry
from benchharness.engines.command.optimizers import OWN
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import Positive
from benchharness.hyperparameters.config import select
from benchharness.hyperparameters.durations import in_steps
from benchharness.hyperparameters.values import convert_all
from benchharness.registry.signature import Hparam, Schema


def schema_of(schedule: str) -> Schema:
    """The script's own is scaled to peak at `base_lr`, if that is given."""
    if schedule == OWN:
        return {"base_lr": Hparam(Positive | None, None)}
    return select(registry.schedules, schedule, "lr_hparams.schedule").schema


def rates_of(lr_hparams: Mapping[str, Any], num_steps: int, steps_per_epoch: int | None) -> bytes:
    """As doubles. Empty for the script's own schedule."""
    given = dict(lr_hparams)
    name = given.pop("schedule", "constant")
    steps = {k: in_steps(v, num_steps, Fraction(steps_per_epoch or 0)) for k, v in given.items()}
    if not steps_per_epoch and steps != {
        k: in_steps(v, num_steps, Fraction(1)) for k, v in given.items()
    }:
        raise InputError("lr_hparams counts epochs, so the workload needs steps_per_epoch.")
    hparams = convert_all(steps, schema_of(name), f"the schedule {name}", prefix="lr_hparams.")
    if name == OWN:
        return b""
    component = registry.schedules.component(name)
    schedule = component.function(num_steps, **hparams)
    every = (
        schedule(np.arange(num_steps))
        if component.is_built_in
        else [*map(schedule, range(num_steps))]
    )
    rates = np.asarray(every, np.float64)
    if not (np.isfinite(rates) & (rates >= 0)).all():
        raise InputError(
            f"the schedule {name} gives a rate below 0 or not finite. Check lr_hparams."
        )
    return rates.tobytes()
