"""Finds the totals and means that a spreadsheet keeps among its rows."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from benchharness.errors import InputError
from benchharness.formats.sheets import Sheet

Statistic = Callable[[np.ndarray], Any]

_LABEL = re.compile(
    r"\W*(?:(?:\w+ ){0,2}(?:sub-?)?(?P<total>totals?|totale|totaal|sums?|summe|gesamt|Σ|合计|合計)"
    r"(?: .{0,20})?|(?:\w+ )?(?P<mean>means?|averages?|avg|mittelwert|moyenne|overall)"
    r"|(?P<other>all|median|min|minimum|max|maximum|std|stdev|sd|count))\W*",
    re.IGNORECASE,
)
_SUM_AND_MEAN: tuple[Statistic, ...] = (np.sum, np.mean)
_OTHERS: tuple[Statistic, ...] = (np.median, np.min, np.max, len, lambda x: np.std(x, ddof=1))
_FOOTER_ROWS = 3
_MAX_LABELLED = 10
_ADVICE = "Delete the row. If it is an example, move it to the middle, without such a label."


def check_no_summary_rows(sheet: Sheet, ignored: Iterable[np.ndarray]) -> None:
    """A row is a summary if its numbers are statistics of other rows, beyond coincidence.

    A label lowers the evidence that is needed. It may also be in an `ignored` column.
    """
    flat = [column for column in sheet.columns.values() if column.ndim == 1]
    numbers = [column for column in flat if column.dtype.kind == "f"]
    texts = [
        column for column in (*flat, *ignored) if column.ndim == 1 and column.dtype.kind in "OTU"
    ]
    if not numbers or (count := len(numbers[0])) < 4:
        return
    labels = _labels(texts)
    is_example = np.ones(count, bool)
    is_example[list(labels)] = False
    labelled = sorted(labels)
    for number, row in enumerate(labelled):
        if _MAX_LABELLED <= number < len(labelled) - _MAX_LABELLED:
            continue
        statistics = _SUM_AND_MEAN + (_OTHERS if labels[row]["other"] else ())
        group = slice(labelled[number - 1] + 1 if number else 0, row)  # For a subtotal.
        if any(_chance(numbers, row, rows, statistics, 0.5) < 0.2 for rows in (is_example, group)):
            cause = f"the row {labels[row][0]!r} summarizes other rows, and is no example"
            raise InputError(f"{sheet.place(row)}: {cause}. {_ADVICE}")
    ends = {row: slice(row) for row in range(count - _FOOTER_ROWS, count)} | {0: slice(1, None)}
    for row, rows in ends.items():
        lacks_text = any(text[row] == "" and (text[rows] != "").all() for text in texts)
        in_all, in_half = (_chance(numbers, row, rows, _SUM_AND_MEAN, s) for s in (1, 0.5))
        if in_all < (0.05 if lacks_text else 1e-3) or in_half < 1e-6:
            cause = "the row is the total or the mean of the other rows, and no example"
            raise InputError(f"{sheet.place(row)}: {cause}. {_ADVICE}")
        if row in labels and not labels[row]["other"]:
            message = (
                f"the row {labels[row][0]!r} counts as an example. Delete it if it is a total."
            )
            warnings.warn(f"{sheet.place(row)}: {message}", stacklevel=1)


def _labels(texts: Iterable[np.ndarray]) -> dict[int, re.Match[str]]:
    """By row. A word such as Average that recurs is a category; only subtotals recur."""
    found: dict[int, re.Match[str]] = {}
    for column in texts:
        for cell in set(column.tolist()):
            if isinstance(cell, str) and len(cell) < 50 and (match := _LABEL.fullmatch(cell)):
                rows = np.flatnonzero(column == cell).tolist()
                if len(rows) == 1 or "subtotal" in cell.lower().replace("-", ""):
                    found |= dict.fromkeys(rows, match)
                if len(found) > 100 * _MAX_LABELLED:
                    return found
    return found


def _chance(
    columns: Sequence[np.ndarray],
    row: int,
    others: slice | np.ndarray,
    statistics: Sequence[Statistic],
    needed_share: float,
) -> float:
    """Roughly, how likely an example would match so well. 1 if too few columns match."""
    chance, hits, tried = 1.0, 0, 0
    for column in columns:
        value, rest = float(column[row]), column[others]
        rest = rest[np.isfinite(rest)]
        if not np.isfinite(value) or len(rest) < 3 or (rest == value).all():
            continue
        tried += 1
        decimals = len(np.format_float_positional(value).partition(".")[2])
        rounding = max(0.5001 * 10.0**-decimals, 1e-6 * abs(value))
        if any(abs(statistic(rest) - value) <= rounding for statistic in statistics):
            hits += 1
            spread = float(np.ptp(rest))
            if abs(value - rest.mean()) > 2 * spread + rounding:  # As only a sum can be.
                chance *= 1e-4
            else:
                as_near = float((np.abs(rest - value) <= rounding).mean())
                chance *= min(max(as_near, 2 * rounding / max(spread, rounding)), 1)
    return chance if hits >= needed_share * tried else 1.0
