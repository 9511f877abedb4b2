"""The float hparams that enter compiled programs as arguments, so that trials can share those."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from benchharness.hyperparameters.config import Choice, Config
from benchharness.hyperparameters.schema import TrainingHparams

Floats = dict[str, dict[str, Any]]
"""Under `training` and `optimizer`, each traced hparam's value or tracer."""

_PLACEHOLDER: Any = "traced"
"""Stands where a traced hparam was taken out, so that using it by mistake fails."""


def floats_of(config: Config) -> Floats:
    """The non-zero floats of the trainer, and of the optimizer if it can take tracers."""
    optimizer = config.optimizer.explicit_hparams if config.optimizer.component.traceable else {}
    return {"training": _floats(vars(config.training)), "optimizer": _floats(optimizer)}


def floats_of_run(config: Config, num_steps: int) -> Floats:
    """`floats_of`, and the run's length for an optimizer that follows it."""
    floats = floats_of(config)
    if follows_run_length(config.optimizer):
        floats["optimizer"]["num_steps"] = np.float32(max(num_steps, 1))
    return floats


def follows_run_length(optimizer: Choice) -> bool:
    """A built-in optimizer's warm-up of None lasts for the whole run."""
    lengths = [value for key, value in optimizer.hparams.items() if key.endswith("_warmup_steps")]
    return optimizer.component.is_built_in and None in lengths


def static_training(config: Config) -> TrainingHparams:
    traced = dict.fromkeys(["rng_seed", *floats_of(config)["training"]], _PLACEHOLDER)
    return dataclasses.replace(config.training, **traced)


def static_optimizer(config: Config) -> Choice:
    return config.optimizer.replace(**dict.fromkeys(floats_of(config)["optimizer"], _PLACEHOLDER))


def _floats(hparams: Mapping[str, Any]) -> dict[str, Any]:
    # One that float32 would round to 0 or 1 stays static, where Python computes with it exactly.
    return {
        key: np.float32(value)
        for key, value in hparams.items()
        if isinstance(value, float)
        and 1e-37 < abs(value) < 1e38
        and (value == 1 or np.float32(value) != 1)
    }
