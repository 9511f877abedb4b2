"""Early stopping by target, patience and time. All that it remembers is in `Progress`."""

import dataclasses
import math
from collections.abc import Collection, Mapping

from benchharness.errors import InputError, suggestion
from benchharness.training.options import RunOptions
from benchharness.training.step.state import Progress

OPTION_NAMES = (
    "early_stopping_target_name",
    "early_stopping_target_value",
    "early_stopping_mode",
    "early_stopping_patience",
    "max_train_secs",
)


@dataclasses.dataclass(frozen=True)
class Stopping:
    options: RunOptions

    @property
    def _sign(self) -> int:
        return 1 if self.options.early_stopping_mode in ("above", "greater") else -1

    @property
    def _watched(self) -> str:
        return f"{'max' if self._sign > 0 else 'min'} {self.options.early_stopping_target_name}"

    def check_target(self, columns: Collection[str], open_prefixes: tuple[str, ...] = ()) -> None:
        """Callbacks name their columns only when they run: those pass by their prefix."""
        name = self.options.early_stopping_target_name
        if name is not None and name not in columns and not name.startswith(open_prefixes):
            raise InputError(
                f"early_stopping_target_name {name} is in no report.{suggestion(name, columns)} "
                f"The columns are: {', '.join(columns)}."
            )

    def observe(self, report: Mapping[str, float], progress: Progress) -> None:
        name = self.options.early_stopping_target_name
        if name is None:
            return
        if progress.watched != self._watched:
            progress.watched, progress.best_value = self._watched, None
            progress.reports_since_best = 0
        value, best = report.get(name, math.nan), progress.best_value
        progress.last_value = value if math.isfinite(value) else None
        if math.isfinite(value) and (best is None or self._sign * (value - best) > 0):
            progress.best_value, progress.reports_since_best = value, 0
        else:
            progress.reports_since_best += 1

    def out_of_time(self, progress: Progress) -> bool:
        return progress.train_time >= (self.options.max_train_secs or math.inf)

    def reason(self, progress: Progress) -> str | None:
        """Why the trial should end before its last step, if it should."""
        if progress.watched == self._watched:
            target, last = self.options.early_stopping_target_value, progress.last_value
            if target is not None and last is not None and self._sign * (last - target) >= 0:
                return "target"
            if progress.reports_since_best >= (self.options.early_stopping_patience or math.inf):
                return "patience"
        return "max_train_secs" if self.out_of_time(progress) else None
