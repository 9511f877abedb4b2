"""What the trainer needs of whatever takes its steps."""

import abc
import dataclasses
import importlib
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from benchharness.params.paths import Tree
from benchharness.training.setup import TrialSetup
from benchharness.training.step.state import TrainState
from benchharness.training.steppers.feed import Feed

_BY_BRIDGE = {
    None: ("compiled", "CompiledStepper"),
    "PyTorch": ("pytorch", "TorchStepper"),
    "AlgoPerf": ("algoperf", "SubmissionStepper"),
}


class Stepper(abc.ABC):
    """Building one does no work. Behind a bridge, it holds the optimizer's state itself."""

    train_time = 0.0
    """The trial's `train_time` when `advance` is called."""

    def __init__(self, setup: TrialSetup) -> None:
        self.setup = setup
        self._feed: Feed | None = None

    @abc.abstractmethod
    def check(self) -> None:
        """Finds what would make a step fail, without compiling."""

    @abc.abstractmethod
    def compile(self) -> Any:
        """Prepares to take steps, and returns the executable that needs the most memory, if any."""

    @abc.abstractmethod
    def advance(self, state: TrainState, step: int, count: int) -> TrainState:
        """Takes from 1 to `count` steps from `step`. It need not wait for the device."""

    def start(self, state: TrainState, saved: Mapping[str, np.ndarray]) -> None:  # noqa: B027
        """Takes up `state`. If that was restored, `saved` has its checkpoint's arrays."""

    def former_fault(self) -> str | None:
        """What was wrong with this trial's steps, if format 1 or 2 stored it."""
        return None

    def own_arrays(self) -> dict[str, np.ndarray]:
        """What a checkpoint must hold besides the state, by paths under `/optimizer_state/`."""
        return {}

    def before_evaluation(self, state: TrainState) -> TrainState | None:
        """The state to evaluate and go on from, if the optimizer changes it. This is timed."""
        return None

    def after_report(self, report: Mapping[str, Any]) -> None:  # noqa: B027
        """Sees each row once it is written."""

    def compile_seconds(self) -> float:
        """The time since the last call that timed methods spent compiling. It does not count."""
        return 0.0

    def eval_params(self, state: TrainState) -> Tree | None:
        """The parameters to evaluate, if they are not the trained ones."""
        return None

    @property
    def has_eval_params(self) -> bool:
        """False only if `eval_params` is known to give None."""
        return True

    def passes_per_step(self) -> dict[str, float | None]:
        """The mean number of `forward` and `backward` passes so far; None where it is unknown."""
        return {"forward": None, "backward": None}

    def close(self) -> None:
        """Ends the threads that read data."""
        if self._feed:
            self._feed.close()


def diverged_by(failure: Exception, state: TrainState) -> TrainState:
    """A numerical failure raises an error in Python, where a compiled step would give NaN."""
    warnings.warn(f"{failure}. That counts as a divergence.")
    return dataclasses.replace(state, diverged=state.diverged | True)


def stepper_for(setup: TrialSetup) -> Stepper:
    """Imports a bridge, and so its framework, only for a trial that uses it."""
    module, name = _BY_BRIDGE[setup.config.optimizer.component.bridge]
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)(setup)
