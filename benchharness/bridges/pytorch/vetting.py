"""Tries a class on made-up tensors before a trial: is all of it driven, and all its state saved?"""

from collections.abc import Sequence
from typing import Any

import torch

from benchharness.bridges.pytorch import saving
from benchharness.bridges.pytorch.standalone.driver import off_stage
from benchharness.bridges.pytorch.standalone.failures import Refusal, is_numerical
from benchharness.bridges.pytorch.standalone.groups import Trained
from benchharness.bridges.pytorch.standalone.recipe import Builder, Recipe
from benchharness.bridges.pytorch.standalone.rehearsal import Rehearsal
from benchharness.bridges.pytorch.standalone.wiring import check_wiring
from benchharness.hyperparameters.merging import flatten

_FEW_STEPS, _MANY_STEPS, _MANY_LARGE_STEPS = 3, 1009, 101
"""Primes, so that two runs that share a counter do not meet its period alike."""


_passed: dict[str, Builder] = {}


def vet(
    recipe: Recipe, tensors: Sequence[Trained], rate: float, resumption: bool, wiring: bool
) -> None:
    """Once for all the trials of a search, which differ only in their floats."""
    settings = flatten({k: v for k, v in vars(recipe).items() if k not in ("builder", "options")})
    key = repr([{k: _outline(v) for k, v in settings.items()}, resumption, wiring])
    if _passed.get(key) is recipe.builder:
        return
    with off_stage():
        if rehearsal := Rehearsal.begun(recipe, tensors, rate, _FEW_STEPS):
            if resumption:
                _check_resumes(rehearsal)
            if wiring:
                check_wiring(rehearsal)
            _passed[key] = recipe.builder
        elif wiring and (unstepped := Rehearsal.begun(recipe, tensors, rate, 0)):
            check_wiring(unstepped)  # Its step may have failed for want of another call.


def _outline(value: Any) -> Any:
    """Of a float, only whether it is switched on."""
    if isinstance(value, tuple | list):
        return list(map(_outline, value))
    return bool(value) if isinstance(value, float) else value


def _check_resumes(unbroken: Rehearsal) -> None:
    """State that a checkpoint misses, wherever it is kept, makes a restored twin go another way."""
    resumed, saved = unbroken.anew(), unbroken.driver
    arrays = saving.to_arrays(saved.optimizers, saved.params)
    saving.restore(resumed.driver.optimizers, resumed.driver.params, arrays)
    for param, value in zip(resumed.driver.params, saved.params, strict=True):
        param.data.copy_(value.data)
    resumed.number, before = unbroken.number, unbroken.survey().outside
    agrees = _go_on_alike(unbroken, resumed, _FEW_STEPS)
    if agrees and unbroken.survey().outside != before:  # A log, or a counter that acts rarely.
        steps = _MANY_STEPS if unbroken.is_small else _MANY_LARGE_STEPS
        agrees = _go_on_alike(unbroken, resumed, steps)
    if not agrees:
        raise Refusal(
            f"{saved.recipe.name} takes other steps once it is saved and restored, so its results "
            "would depend on interruptions and on earlier trials. It keeps state in a global, a "
            "class attribute, a closure or an iterator. Keep that in `self` or `self.state`."
        )


def _go_on_alike(one: Rehearsal, other: Rehearsal, steps: int) -> bool:
    try:
        one.run(steps)
    except Exception:  # The trial itself will show it.
        return True
    try:
        other.run(steps)
    except Exception as error:
        if is_numerical(error):
            return False
        raise
    pairs = zip(one.driver.params, other.driver.params, strict=True)
    return all(torch.allclose(a, b, rtol=0, atol=0, equal_nan=True) for a, b in pairs)
