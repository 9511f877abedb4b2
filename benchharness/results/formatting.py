"""Formats numbers and lists of names for reports and warnings."""

import collections
import math
from collections.abc import Iterable
from typing import Any

NO_VALUE = "\N{EN DASH}"


def format_value(value: Any) -> str:
    """Floats get three significant digits, or from 1,000 on are rounded to an integer."""
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(format_value, value))}]"
    if not isinstance(value, float):
        return NO_VALUE if value is None else str(value)
    if math.isnan(value):
        return NO_VALUE
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.3g}"


def format_interval(mean: float, low: float, high: float, unit: str = "") -> str:
    """`mean (low to high)`, with enough digits to tell the two ends apart."""
    if math.isnan(low):
        return format_value(mean) + unit
    digits = next((n for n in range(3, 7) if f"{low:.{n - 1}g}" != f"{high:.{n - 1}g}"), 3)
    write = format_value if digits == 3 else f"{{:.{digits}g}}".format
    return f"{write(mean)}{unit} ({write(low)} to {write(high)})"


def join_with_and(names: list[str]) -> str:
    """`a, b and c`"""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def join_some(names: list[str], limit: int = 4) -> str:
    """`a, b, c, d and 7 more`"""
    more = [f"{len(names) - limit} more"] if len(names) > limit else []
    return join_with_and(names[:limit] + more)


def join_counted(clauses: Iterable[str], limit: int) -> str:
    """`a changed (2 times) and b changed`"""
    counts = collections.Counter(clauses).items()
    return join_some([text if n == 1 else f"{text} ({n} times)" for text, n in counts], limit)


def counted(count: int, noun: str) -> str:
    """`1 seed`, `1,200 seeds`"""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
