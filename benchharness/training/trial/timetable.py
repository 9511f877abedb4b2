"""When a trial reports, keeps a checkpoint and ends."""

import dataclasses

from benchharness.errors import InputError
from benchharness.training.options import RunOptions

_DEFAULT_REPORTS = 10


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
