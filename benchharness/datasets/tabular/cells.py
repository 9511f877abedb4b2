"""What the text of a cell means: nothing, a binary label, or a name."""

import math
import re
import unicodedata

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


def folded(text: str) -> str:
    """One form for texts that differ only in case, or in how Unicode spells them."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def column_key(name: str) -> str:
    """Names that differ only in case, or in spaces for underscores, are one name."""
    return re.sub(r"[\s_]+", "_", folded(name))
