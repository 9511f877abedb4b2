"""The spellings of missing values and binary labels in training data."""

import math

MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n"])
_LABEL_WORDS = {
    word: float(value)
    for pair in ("false true", "no yes", "n y", "inactive active", "negative positive")
    for value, word in enumerate(pair.split())
}


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING


def binary_label(cell: str) -> float | None:
    """0, 1, NaN if it is missing, or None if it is no label."""
    if is_missing(cell):
        return math.nan
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return _LABEL_WORDS.get(cell.casefold())
    return number if number in (0, 1) else None
