"""Callbacks: `(trial, *, ...) -> (snapshot -> {key: number})`, run at every report."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from benchharness import registry
from benchharness.errors import InputError
from benchharness.hyperparameters.config import Choice, select
from benchharness.hyperparameters.values import convert_all
from benchharness.params.paths import Tree
from benchharness.training.setup import TrialSetup
from benchharness.training.step.state import TrainState


@dataclasses.dataclass(frozen=True)
class TrialContext:
    """What a callback is built from. The directory may not exist yet. `setup` is internal."""

    hparams: ConfigDict
    directory: Path
    setup: TrialSetup


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """What a callback sees at a report: a copy, which it may keep. `state` is internal."""

    global_step: int
    state: TrainState

    @property
    def params(self) -> Tree:
        return self.state.params

    @property
    def batch_stats(self) -> Tree:
        return self.state.model_state.get("batch_stats", {})

    @property
    def optimizer_state(self) -> Tree:
        return self.state.optimizer_state


def choose_callbacks(configs: Sequence[Mapping[str, Any]]) -> dict[str, Choice]:
    """Keyed by the prefix of their columns: the hparam `name`, or else the registered name."""
    chosen: dict[str, Choice] = {}
    for number, config in enumerate(configs):
        key, hparams = f"callback_configs[{number}]", dict(config)
        if "callback_name" not in hparams:
            raise InputError(f"{key} needs a callback_name. (benchharness list callbacks)")
        component = select(registry.callbacks, hparams.pop("callback_name"), f"{key}.callback_name")
        see = f"benchharness list callbacks {component.name}"
        hparams = convert_all(
            hparams, component.schema, component.name, prefix=f"{key}.", help_command=see
        )
        prefix = hparams.get("name", component.name)
        if prefix in (*chosen, "train", "valid", "test"):
            raise InputError(f"the columns {prefix}/... of {key} are taken. Give it another name.")
        chosen[prefix] = Choice(component, hparams)
    return chosen


class Callbacks:
    def __init__(self, setup: TrialSetup, directory: Path) -> None:
        choices = choose_callbacks(setup.options.callback_configs)
        context = TrialContext(ConfigDict(setup.config.to_dict()).lock(), directory, setup)
        self._callbacks: dict[str, Callable[[Snapshot], Mapping[str, Any] | None]] = {
            f"{prefix}/": choice(context) for prefix, choice in choices.items()
        }
        self.prefixes = tuple(self._callbacks)
        for choice, callback in zip(choices.values(), self._callbacks.values(), strict=True):
            if not callable(callback):
                raise InputError(
                    f"the callback {choice.name} returned a {type(callback).__name__}. It must "
                    "return the function that each report calls with a snapshot."
                )

    def __call__(self, step: int, state: TrainState) -> dict[str, float]:
        if not self._callbacks:
            return {}
        snapshot = Snapshot(step, jax.tree.map(jnp.copy, state))  # The next step reuses `state`.
        return {
            f"{prefix}{key}": _number(value, f"{prefix}{key}")
            for prefix, callback in self._callbacks.items()
            for key, value in _named(callback(snapshot), prefix).items()
        }


def _named(values: Any, prefix: str) -> Mapping[Any, Any]:
    if not isinstance(values, Mapping | None):
        raise InputError(
            f"the callback for {prefix}... must give a dict of numbers, not {values!r:.100}."
        )
    return values or {}


def _number(value: Any, column: str) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind in "OSUc":
        raise InputError(f"the callback value {column} must be one number, not {value!r:.100}.")
    return int(array.item()) if array.dtype.kind in "biu" else float(array.item())
