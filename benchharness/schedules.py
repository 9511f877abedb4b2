"""Learning-rate schedules: `(num_steps, *, ...) -> (step -> learning rate)`. Steps count from 0.

Every schedule NAME that has no warm-up, including a user's, gets a variant NAME_warmup.
"""

import functools
import importlib
import inspect
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.bounds import (
    Fraction,
    NonNegative,
    Positive,
    PositiveSteps,
    Steps,
)
from benchharness.registry import schedules

Schedule = Callable[[Any], Any]


def _library(step: Any) -> Any:
    """A study of a command computes its rates with NumPy, and so never imports JAX."""
    return np if isinstance(step, np.ndarray) else importlib.import_module("jax.numpy")


def _with_warmup(make: Callable[..., Schedule]) -> Callable[..., Schedule] | None:
    signature = inspect.signature(make)
    if "warmup_steps" in signature.parameters or "base_lr" not in signature.parameters:
        return None

    def warmed_up(
        num_steps: int, *, warmup_steps: Steps, warmup_power: Positive = 1.0, **hparams: Any
    ) -> Schedule:
        later = make(max(num_steps - warmup_steps, 1), **hparams)
        base_lr = hparams.get("base_lr", signature.parameters["base_lr"].default)

        def schedule(step: Any) -> Any:
            xp = _library(step)
            rising = base_lr * (step / max(warmup_steps, 1)) ** warmup_power
            return xp.where(step < warmup_steps, rising, later(xp.maximum(step - warmup_steps, 0)))

        return schedule

    own = inspect.signature(warmed_up).parameters  # Before update_wrapper hides them.
    functools.update_wrapper(warmed_up, make)
    inherited = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    parameters = [*inherited, own["warmup_steps"], own["warmup_power"]]
    warmed_up.__dict__["__signature__"] = signature.replace(parameters=parameters)
    warmed_up.__doc__ = f"""Warms up from 0 to `base_lr`, then follows `{make.__name__}`.

    Args:
        warmup_steps: The length of the warm-up. Later steps and events count from its end.
        warmup_power: The exponent of the warm-up; 1 is linear.
        **hparams: Those of `{make.__name__}`.
    """
    return warmed_up


schedules.add_variants("_warmup", _with_warmup)


@schedules.register("constant")
def constant(num_steps: int, *, base_lr: NonNegative) -> Schedule:
    """Stays at `base_lr`.

    Args:
        num_steps: The length of the run.
        base_lr: The learning rate.
    """
    return lambda step: _library(step).full(np.shape(step), base_lr, float)


@schedules.register("cosine")
def cosine(
    num_steps: int,
    *,
    base_lr: NonNegative,
    end_factor: NonNegative = 0.0,
    cooldown_steps: Steps = 0,
) -> Schedule:
    """Cosine decay, with an optional linear cool-down to 0.

    Args:
        num_steps: The length of the run.
        base_lr: The peak learning rate.
        end_factor: Where the cosine ends, as a fraction of `base_lr`.
        cooldown_steps: The length of the cool-down, which follows the cosine.
    """
    end = base_lr * end_factor
    length = max(num_steps - cooldown_steps, 1)

    def schedule(step: Any) -> Any:
        xp = _library(step)
        # (1 + cos(pi t/T))/2 as a squared sine, which keeps its precision near the end.
        left = xp.maximum(length - step, 0) / length
        rate = end + (base_lr - end) * xp.sin(0.5 * xp.pi * left) ** 2
        return rate * xp.clip((num_steps - step) / cooldown_steps, 0, 1) if cooldown_steps else rate

    return schedule


@schedules.register("polynomial")
def polynomial(
    num_steps: int,
    *,
    base_lr: NonNegative,
    power: NonNegative = 1.0,
    end_factor: NonNegative = 0.0,
    decay_steps: PositiveSteps | None = None,
    decay_steps_factor: Positive | None = None,
) -> Schedule:
    """Polynomial decay, then constant. By default the decay lasts the whole run.

    Args:
        num_steps: The length of the run.
        base_lr: The peak learning rate.
        power: The exponent; 1 is linear.
        end_factor: The final learning rate, as a fraction of `base_lr`.
        decay_steps: The length of the decay, in steps.
        decay_steps_factor: Or its length as a fraction of the run.
    """
    if decay_steps is not None and decay_steps_factor is not None:
        raise InputError("give lr_hparams.decay_steps or decay_steps_factor, not both.")
    share = round(num_steps * (decay_steps_factor or 1), 6)
    if share >= 2**31:
        raise InputError("lr_hparams.decay_steps_factor makes the decay last over 2^31 steps.")
    length = decay_steps or max(int(share), 1)
    end = base_lr * end_factor
    return lambda step: (
        end + (base_lr - end) * (_library(step).maximum(length - step, 0) / length) ** power
    )


@schedules.register("piecewise_constant")
def piecewise_constant(
    num_steps: int,
    *,
    base_lr: NonNegative,
    decay_events: tuple[Steps, ...],
    decay_factors: tuple[NonNegative, ...],
) -> Schedule:
    """`base_lr` times the factor of the last event before the step. Factors are not cumulative.

    Args:
        num_steps: The length of the run.
        base_lr: The learning rate up to and including the first event.
        decay_events: Steps, in increasing order.
        decay_factors: One factor of `base_lr` for each event.
    """
    _check_events(decay_events, decay_factors)
    events, factors = np.array(decay_events, np.int32), [1.0, *decay_factors]

    def schedule(step: Any) -> Any:
        xp = _library(step)
        return base_lr * xp.array(factors)[(xp.expand_dims(step, -1) > events).sum(-1)]

    return schedule


@schedules.register("piecewise_linear")
def piecewise_linear(
    num_steps: int,
    *,
    base_lr: NonNegative,
    decay_events: tuple[Steps, ...],
    decay_factors: tuple[NonNegative, ...],
) -> Schedule:
    """Interpolates linearly from `base_lr` through the events, and is constant after the last.

    Args:
        num_steps: The length of the run.
        base_lr: The learning rate at step 0.
        decay_events: Steps, in increasing order.
        decay_factors: One factor of `base_lr` for each event.
    """
    _check_events(decay_events, decay_factors)
    events, factors = np.array([0.0, *decay_events]), np.array([1.0, *decay_factors])
    return lambda step: base_lr * _library(step).interp(step, events, factors)


@schedules.register("rsqrt_normalized_decay")
def rsqrt_normalized_decay(
    num_steps: int, *, base_lr: NonNegative, squash_steps: PositiveSteps = 1000
) -> Schedule:
    """Starts at `base_lr` and falls as 1/sqrt(step + `squash_steps`).

    Args:
        num_steps: The length of the run.
        base_lr: The peak learning rate.
        squash_steps: The offset; a larger one makes the decay slower.
    """
    return lambda step: base_lr / _library(step).sqrt(1 + step / squash_steps)


@schedules.register("t2t_rsqrt_normalized_decay")
def t2t_rsqrt_normalized_decay(
    num_steps: int, *, base_lr: NonNegative, defer_steps: PositiveSteps = 1000
) -> Schedule:
    """Stays at `base_lr` for `defer_steps`, then falls as 1/sqrt(step).

    Args:
        num_steps: The length of the run.
        base_lr: The peak learning rate.
        defer_steps: The number of steps before the decay starts.
    """
    return lambda step: (
        base_lr * _library(step).sqrt(defer_steps / _library(step).maximum(step, defer_steps))
    )


@schedules.register("mlperf_polynomial")
def mlperf_polynomial(
    num_steps: int,
    *,
    base_lr: NonNegative,
    warmup_steps: Steps = 0,
    warmup_power: Positive = 1.0,
    start_lr: NonNegative = 0.0,
    end_lr: NonNegative = 0.0,
    power: NonNegative = 2.0,
    decay_end: int = -1,
) -> Schedule:
    """MLPerf's ResNet schedule: from `start_lr` up to `base_lr`, then down to `end_lr`.

    Args:
        num_steps: The length of the run.
        base_lr: The peak learning rate.
        warmup_steps: The length of the warm-up.
        warmup_power: The exponent of the warm-up; 1 is linear.
        start_lr: The learning rate at the start of the warm-up.
        end_lr: The learning rate at the end of the decay.
        power: The exponent of the decay.
        decay_end: If positive, the learning rate is constant from this step on.
    """
    length = max(num_steps - warmup_steps + 1, 1)

    def schedule(step: Any) -> Any:
        xp = _library(step)
        step = xp.minimum(step, decay_end) if 0 < decay_end < 2**31 else step
        rising = start_lr + (base_lr - start_lr) * (step / max(warmup_steps, 1)) ** warmup_power
        left = xp.clip(length - (step - warmup_steps), 0, length) / length
        return xp.where(step < warmup_steps, rising, end_lr + (base_lr - end_lr) * left**power)

    return schedule


@schedules.register("compound")
def compound(
    num_steps: int, *, base_lr: NonNegative, factors: str = "constant", warmup_steps: Steps = 0
) -> Schedule:
    """The product of the schedules named in `factors`.

    Args:
        num_steps: The length of the run.
        base_lr: The value of the factor `constant`.
        factors: Any of `constant`, `linear_warmup` and `rsqrt_decay`, joined by `*`.
        warmup_steps: Where `linear_warmup` reaches 1 and `rsqrt_decay` starts to fall.
    """
    known: dict[str, Schedule] = {
        "constant": constant(num_steps, base_lr=base_lr),
        "linear_warmup": lambda t: _library(t).where(
            t < warmup_steps, t / max(warmup_steps, 1), 1.0
        ),
        "rsqrt_decay": lambda t: 1 / _library(t).sqrt(_library(t).maximum(t, max(warmup_steps, 1))),
    }
    names = [name.strip() for name in factors.split("*")]
    for name in names:
        if name not in known:
            raise InputError(
                f"lr_hparams.factors has {name!r}, which is not one of {', '.join(known)}."
                + suggestion(name, known)
            )
    return lambda step: math.prod(known[name](step) for name in names)


@schedules.register("warmup_stable_decay")
def warmup_stable_decay(
    num_steps: int,
    *,
    base_lr: NonNegative,
    cooldown_fraction: Fraction = 0.2,
) -> Schedule:
    """Stays at `base_lr`, then decays linearly to 0. `warmup_stable_decay_warmup` adds a warm-up.

    Args:
        num_steps: The length of the run.
        base_lr: The peak learning rate.
        cooldown_fraction: The length of the decay, as a fraction of the run.
    """
    cooldown = max(num_steps * cooldown_fraction, 1e-9)
    return lambda step: base_lr * _library(step).clip((num_steps - step) / cooldown, 0, 1)


def _check_events(events: tuple[int, ...], factors: tuple[float, ...]) -> None:
    if len(events) != len(factors):
        raise InputError(
            f"lr_hparams has {len(events)} decay_events but {len(factors)} decay_factors."
        )
    if any(later < earlier for earlier, later in itertools.pairwise(events)):
        raise InputError(f"lr_hparams.decay_events must be in order, not steps {list(events)}.")
