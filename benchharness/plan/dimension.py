"""One searched hparam, and the scale on which its values are spread."""

import dataclasses
import math
import re
from collections.abc import Iterable
from typing import Any, Literal

_RATE = re.compile(r"(.*\.)?(base_lr|learning_rate|lr)")


def is_rate(key: str) -> bool:
    return bool(_RATE.fullmatch(key))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dimension:
    """A range, or a list of feasible points."""

    min: float | None = None
    max: float | None = None
    scaling: Literal["linear", "log", "one_minus_log"] = "linear"
    feasible_points: tuple[Any, ...] = ()
    widen: bool = False
    is_percent: bool = False
    """Whether the range is in percent of the run, so that its values are text such as `5%`."""

    def number(self, value: Any) -> float:
        """A value of a range as a number: 5.0 for `5%`."""
        return float(value.removesuffix("%") if isinstance(value, str) else value)

    def position(self, value: Any) -> float:
        """Where a value lies on a range's scale: 0 at `min`, and 1 at `max`."""
        low, high = self._ends()
        return (self._scaled(self.number(value)) - low) / (high - low)

    def at(self, position: float) -> float:
        """The inverse of `position`."""
        low, high = self._ends()
        scaled = low + position * (high - low)
        if self.scaling == "linear":
            return scaled
        return math.exp(scaled) if self.scaling == "log" else -math.expm1(-scaled)

    def covering(self, values: Iterable[Any]) -> "Dimension":
        """The range, made wide enough for `values` if it may widen."""
        if not self.widen or self.min is None or self.max is None:
            return self
        numbers = [self.min, self.max, *map(self.number, values)]
        return dataclasses.replace(self, min=float(min(numbers)), max=float(max(numbers)))

    def _ends(self) -> tuple[float, float]:
        assert self.min is not None and self.max is not None
        return self._scaled(self.min), self._scaled(self.max)

    def _scaled(self, number: float) -> float:
        if self.scaling == "linear":
            return number
        return math.log(number) if self.scaling == "log" else -math.log1p(-number)
