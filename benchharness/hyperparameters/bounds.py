"""Number types with limits, for the signatures of components."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any


@dataclasses.dataclass(frozen=True)
class Check:
    """Inside `Annotated`, a condition that completes the sentence "X must be ..."."""

    description: str
    holds: Callable[[Any], bool]


_POSITIVE = Check("above 0", lambda value: value > 0)
_NON_NEGATIVE = Check("at least 0", lambda value: value >= 0)
_FITS_A_STEP = Check("below 2^31", lambda value: value < 2**31)

PositiveInt = Annotated[int, _POSITIVE]
Count = Annotated[int, _NON_NEGATIVE]
Steps = Annotated[Count, _FITS_A_STEP]
PositiveSteps = Annotated[PositiveInt, _FITS_A_STEP]
Positive = Annotated[float, _POSITIVE]
NonNegative = Annotated[float, _NON_NEGATIVE]
Fraction = Annotated[float, Check("from 0 to 1", lambda value: 0 <= value <= 1)]
BelowOne = Annotated[float, Check("at least 0 and below 1", lambda value: 0 <= value < 1)]
Sizes = Annotated[tuple[PositiveInt, ...], Check("a list of at least one size", bool)]
