"""Numbers written with either decimal mark, and with thousands separators."""

import collections
import re
from collections.abc import Iterable
from typing import Literal

import numpy as np

DecimalMark = Literal[".", ","]

_MINUS = "\N{MINUS SIGN}"
_OTHER_SEPARATORS = "'\N{RIGHT SINGLE QUOTATION MARK} \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_SEPARATORS = {".": "," + _OTHER_SEPARATORS, ",": "." + _OTHER_SEPARATORS}
# Stricter than the option `thousands` of pandas, which reads 1,2 as 12.
_IS_NUMBER = {
    mark: re.compile(
        rf"[-+{_MINUS}]?(?:(?:\d+|(?!0)\d{{1,3}}(?:[{separators}]\d{{3}})+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    ).fullmatch
    for mark, separators in _SEPARATORS.items()
}


def parse_numbers(cells: Iterable[str], mark: DecimalMark) -> np.ndarray:
    """Floats, with NaN for each cell that is not a number under this decimal mark."""
    import pandas as pd

    valid = pd.Series([cell if _IS_NUMBER[mark](cell) else None for cell in cells], dtype=object)
    to_plain = str.maketrans(mark + _MINUS, ".-", _SEPARATORS[mark])
    return valid.str.translate(to_plain).to_numpy(float, copy=True)


def is_number(cell: str) -> bool:
    """Whether it is one under either decimal mark."""
    return bool(_IS_NUMBER["."](cell) or _IS_NUMBER[","](cell))


def evident_mark(cells: Iterable[str]) -> DecimalMark | None:
    """The decimal mark under which more cells are numbers. None if no cell tells them apart."""
    votes = collections.Counter(_marks_that_fit(c) for c in cells if "," in c or "." in c)
    if not (votes["."] or votes[","]):
        return None
    return "," if votes[","] > votes["."] else "."


def are_ambiguous(cells: Iterable[str], marks: str = ".,") -> np.ndarray:
    """Which cells are like 1,234, whose mark (one of `marks`) may be for decimals or thousands."""
    return np.array([any(m in c for m in marks) and _marks_that_fit(c) == ".," for c in cells])


def _marks_that_fit(cell: str) -> str:
    return ("." if _IS_NUMBER["."](cell) else "") + ("," if _IS_NUMBER[","](cell) else "")
