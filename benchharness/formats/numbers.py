"""Numbers written with either decimal mark, and with marks between thousands."""

import re
from collections.abc import Iterable
from typing import Literal

DecimalMark = Literal[".", ","]

_GROUPING = {mark: f"{other}'’ \u00a0\u202f" for mark, other in (".,", ",.")}  # noqa: RUF001
_GROUPS = r"\d{{1,3}}(?:[{grouping}]\d{{3}})+"
_NUMBERS = {
    mark: re.compile(
        rf"[-+−]?(?:(?:\d+|(?!0){_GROUPS.format(grouping=grouping)})(?:[{mark}]\d*)?|[{mark}]\d+)"  # noqa: RUF001
        r"(?:[eE][-+]?\d+)?"
    )
    for mark, grouping in _GROUPING.items()
}
_AS_PYTHON = {
    mark: str.maketrans(f"{mark}\N{MINUS SIGN}", ".-", grouping)
    for mark, grouping in _GROUPING.items()
}


def parse_number(cell: str, mark: DecimalMark) -> float | None:
    """None if it is no number under this decimal mark."""
    if not _NUMBERS[mark].fullmatch(cell):
        return None
    return float(cell.translate(_AS_PYTHON[mark]))


def is_ambiguous(cell: str) -> bool:
    """As is 1,234, which could have decimals or thousands."""
    return ("," in cell or "." in cell) and all(n.fullmatch(cell) for n in _NUMBERS.values())


def evident_mark(cells: Iterable[str]) -> DecimalMark | None:
    """The decimal mark under which more cells are numbers; None if no cell tells them apart."""
    votes = dict.fromkeys(_NUMBERS, 0)
    for cell in cells:
        if "," in cell or "." in cell:
            fitting = [mark for mark in votes if _NUMBERS[mark].fullmatch(cell)]
            if len(fitting) == 1:
                votes[fitting[0]] += 1
    if not any(votes.values()):
        return None
    return "," if votes[","] > votes["."] else "."
