"""Numbers written with either decimal mark, and with thousands separators."""

from collections.abc import Iterable
from typing import Literal

import numpy as np

DecimalMark = Literal[".", ","]

_MINUS = "\N{MINUS SIGN}"
_OTHER_SEPARATORS = "'\N{RIGHT SINGLE QUOTATION MARK} \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"


def parse_numbers(cells: Iterable[str], mark: DecimalMark) -> np.ndarray:
    """Floats, with NaN for each cell that is not a number under this decimal mark."""
    import pandas as pd

    separators = ("," if mark == "." else ".") + _OTHER_SEPARATORS
    # Stricter than the option `thousands` of pandas, which reads 1,2 as 12.
    digits = rf"(?:\d+|(?!0)\d{{1,3}}(?:[{separators}]\d{{3}})+)"
    number = rf"[-+{_MINUS}]?(?:{digits}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    text = pd.Series(list(cells), dtype=object)
    plain = text.str.translate(str.maketrans(mark + _MINUS, ".-", separators))
    return plain.where(text.str.fullmatch(number)).to_numpy(float)


def evident_mark(cells: Iterable[str]) -> DecimalMark | None:
    """The decimal mark under which more cells are numbers. None if no cell tells them apart."""
    with_dot, with_comma = _are_numbers([cell for cell in cells if "," in cell or "." in cell])
    if (with_dot == with_comma).all():
        return None
    return "," if with_comma.sum() > with_dot.sum() else "."


def are_ambiguous(cells: np.ndarray, marks: str = ".,") -> np.ndarray:
    """Which cells are like 1,234, whose mark (one of `marks`) may be for decimals or thousands."""
    has_mark = np.array([any(mark in cell for mark in marks) for cell in cells], bool)
    has_mark[has_mark] = np.logical_and(*_are_numbers(cells[has_mark].tolist()))
    return has_mark


def _are_numbers(cells: list[str]) -> tuple[np.ndarray, np.ndarray]:
    return ~np.isnan(parse_numbers(cells, ".")), ~np.isnan(parse_numbers(cells, ","))
