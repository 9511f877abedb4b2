"""When a trial reports, keeps a checkpoint and ends."""

import dataclasses
import math
from fractions import Fraction

from benchharness.errors import InputError
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.training.options import RunOptions

_DEFAULT_STEPS = 1000
_DEFAULT_REPORTS = 10


def num_train_steps(options: RunOptions, training: TrainingHparams, train_size: int) -> int:
    if options.num_train_steps is not None:
        return options.num_train_steps
    if training.num_epochs is None:
        return _DEFAULT_STEPS
    steps = math.floor(Fraction(str(training.num_epochs)) * train_size / training.examples_per_step)
    if steps >= 2**31:
        raise InputError(
            f"num_epochs {training.num_epochs:g} makes {steps:,} steps, and a trial has fewer than "
            "2^31. Use fewer epochs."
        )
    return max(steps, 1)


@dataclasses.dataclass(frozen=True)
class Timetable:
    end: int
    options: RunOptions

    def __post_init__(self) -> None:
        for name in ("eval_steps", "checkpoint_steps", "profile_steps"):
            if (last := max(getattr(self.options, name), default=0)) > self.end:
                raise InputError(f"{name} has {last}, but the run ends at step {self.end}.")

    @property
    def _frequency(self) -> int:
        """`eval_steps` alone replace the default reports."""
        default = self.end if self.options.eval_steps else self.end // _DEFAULT_REPORTS
        return self.options.eval_frequency or max(default, 1)

    def reports_at(self, step: int) -> bool:
        periodic = step > 0 and step % self._frequency == 0
        return periodic or step == self.end or step in self.options.eval_steps

    def next_event(self, step: int) -> int:
        options = self.options
        listed = (*options.eval_steps, *options.checkpoint_steps, *options.profile_steps)
        periodic = (step // self._frequency + 1) * self._frequency
        return min(self.end, periodic, *(event for event in listed if event > step))
