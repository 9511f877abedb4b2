"""The learning rate of every step.

Rates reach the step as a table, so no schedule is compiled into it: trials that differ in warm-up,
length or schedule share an executable, and the logged rate is the very number that was applied.
"""

from collections.abc import Hashable
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np

from benchharness.errors import InputError
from benchharness.hyperparameters.config import Config
from benchharness.hyperparameters.durations import in_steps
from benchharness.hyperparameters.values import convert_all
from benchharness.runtime.compiler import key_of

BLOCK = 1024
"""Rates are computed in aligned blocks, so that they never depend on where a run began."""

_MAX_FIRST_BLOCKS = 512
_first_blocks: dict[Hashable, np.ndarray] = {}
"""A study needs each when it checks a trial and when it runs it, and one takes milliseconds."""


class Rates:
    def __init__(self, config: Config, num_steps: int, train_size: int) -> None:
        examples = config.training.examples_per_step
        hparams = {
            key: in_steps(value, num_steps, Fraction(train_size, examples))
            for key, value in config.schedule.hparams.items()
        }
        # Again, now that the lengths are numbers.
        schema, name = config.schedule.component.schema, config.schedule.name
        hparams = convert_all(hparams, schema, name, prefix="lr_hparams.")
        if reference := config.rate_scaling.scale_by_batch_size:
            if "base_lr" not in hparams:
                raise InputError("lr_hparams.scale_by_batch_size needs a schedule with a base_lr.")
            hparams["base_lr"] *= examples / reference
        self._name = name
        self._num_steps = max(num_steps, 1)
        self._schedule = config.schedule(self._num_steps, **hparams)
        # Built-in schedules take arrays, which is several times as fast as `vmap`.
        self._is_built_in = config.schedule.component.is_built_in
        self._on_array = self._schedule if self._is_built_in else jax.vmap(self._schedule)
        self._key = key_of((config.schedule.component.function, hparams, self._num_steps))
        self._whole_run = self.sample(self._num_steps)

    def block(self, number: int) -> np.ndarray:
        """The rates of steps `number * BLOCK` on."""
        if number or not self._is_built_in:  # A user's may read a file or a global variable.
            return self._at(np.arange(BLOCK) + number * BLOCK)
        if self._key not in _first_blocks:
            if len(_first_blocks) >= _MAX_FIRST_BLOCKS:
                del _first_blocks[next(iter(_first_blocks))]
            _first_blocks[self._key] = self._at(np.arange(BLOCK))
        return _first_blocks[self._key]

    def sample(self, stop: int) -> np.ndarray:
        """The rates at evenly spread steps below `stop`."""
        steps = np.linspace(0, stop - 1, BLOCK).astype(np.int32)
        return self.block(0)[steps] if stop <= BLOCK else self._at(steps)

    def typical(self) -> np.float32:
        """A rate for building the optimizer's first state: the largest."""
        return self._whole_run.max()

    def is_constant(self) -> bool:
        return not np.ptp(self._whole_run)

    def _at(self, steps: np.ndarray) -> np.ndarray:
        steps = np.clip(steps, 0, self._num_steps - 1).astype(np.int32)
        try:
            rates = np.asarray(self._on_array(jnp.asarray(steps)), np.float32)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # Written in plain Python.
            rates = np.array([self._schedule(step) for step in steps.tolist()], np.float32)
        if (invalid := ~(np.isfinite(rates) & (rates >= 0))).any():
            raise InputError(
                f"the schedule {self._name} gives the rate {rates[invalid][0]} at step "
                f"{steps[invalid][0]}. Check lr_hparams."
            )
        return rates
