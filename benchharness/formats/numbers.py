"""Numbers written with either decimal mark, and with thousands separators."""

import contextlib
import re
from collections.abc import Iterable
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchharness.formats.arrow import POOL, Cells, as_mask, matches, to_numpy

DecimalMark = Literal[".", ","]

_MINUS = "\N{MINUS SIGN}"
_OTHER_SEPARATORS = "'\N{RIGHT SINGLE QUOTATION MARK} \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_OTHER_MARK = {".": ",", ",": "."}
# Stricter than the option `thousands` of pandas, which reads 1,2 as 12.
_NUMBER = {
    mark: rf"[-+{_MINUS}]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other}{_OTHER_SEPARATORS}]\d{{3}})+)"
    rf"(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    for mark, other in _OTHER_MARK.items()
}
_SAMPLE = 1000


def parse_numbers(cells: Cells, mark: DecimalMark) -> np.ndarray:
    """Floats, with NaN for each cell that is not a number under this decimal mark."""
    if mark == ".":
        with contextlib.suppress(pa.ArrowInvalid):  # Plain numbers need no pattern, which is slow.
            if np.isfinite(numbers := _floats(cells)).all():
                return numbers
    is_valid = matches(cells, _NUMBER[mark])
    valid = cells.filter(as_mask(is_valid))
    for old, new in {_OTHER_MARK[mark]: "", mark: "."}.items():
        valid = pc.replace_substring(valid, old, new, memory_pool=POOL)
    numbers = np.full(len(cells), np.nan)
    try:
        numbers[is_valid] = _floats(valid)
    except pa.ArrowInvalid:
        valid = pc.replace_substring_regex(valid, f"[+{_OTHER_SEPARATORS}]", "")
        numbers[is_valid] = _floats(pc.replace_substring(valid, _MINUS, "-"))
    return numbers


def is_number(cell: str) -> bool:
    """Whether it is one under either decimal mark."""
    return any(re.fullmatch(pattern, cell) for pattern in _NUMBER.values())


def evident_mark(columns: Iterable[Cells]) -> DecimalMark | None:
    """The decimal mark under which more cells are numbers. None if no cell tells them apart."""
    dots = commas = 0
    for cells in columns:
        for part in (cells[:_SAMPLE], cells[_SAMPLE:]):
            fits_dot, fits_comma = matches(part, _NUMBER["."]), matches(part, _NUMBER[","])
            if (fits_dot != fits_comma).any():
                dots += (fits_dot & ~fits_comma).sum()
                commas += (fits_comma & ~fits_dot).sum()
                break
    if commas > dots:
        return ","
    return "." if dots else None


def are_ambiguous(cells: Cells, marks: str = ".,") -> np.ndarray:
    """Which cells are like 1,234, whose mark (one of `marks`) may be for decimals or thousands."""
    has_mark = matches(cells, f".*[{marks}].*")
    if not has_mark.any():
        return has_mark
    return has_mark & matches(cells, _NUMBER["."]) & matches(cells, _NUMBER[","])


def _floats(cells: Cells) -> np.ndarray:
    return to_numpy(pc.cast(cells, pa.float64(), memory_pool=POOL))
