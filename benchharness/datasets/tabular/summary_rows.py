"""Finds the totals and means that a spreadsheet keeps among its rows."""

import collections
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from benchharness.errors import InputError
from benchharness.formats.sheets import Sheet

Statistic = Callable[[np.ndarray], Any]

_LABEL = re.compile(
    r"\W*(?:(?:\w+ ){0,2}(?:sub-?)?(?:totals?|totale|totaal|sums?|summe|gesamt|Σ|合计|合計)"
    r"(?: .{0,20})?|(?:\w+ )?(?:means?|averages?|avg|mittelwert|moyenne|overall)"
    r"|(?P<other>all|median|min|minimum|max|maximum|std|stdev|sd|count))\W*",
    re.IGNORECASE,
)
_SUM_AND_MEAN: tuple[Statistic, ...] = (np.sum, np.mean)
_OTHERS: tuple[Statistic, ...] = (np.median, np.min, np.max, len, lambda x: np.std(x, ddof=1))
_FOOTER_ROWS, _MAX_LABELLED = 3, 10


def check_no_summary_rows(sheet: Sheet, ignored: Iterable[np.ndarray]) -> None:
    """A row is a summary if its label says so, or its numbers do beyond coincidence."""

    def refuse(row: int, cause: str) -> NoReturn:
        advice = "Delete the row. If it is an example, move it to the middle, without such a label."
        raise InputError(f"{sheet.place(row)}: the row {cause}, and is no example. {advice}")

    numbers = [c for c in sheet.columns.values() if c.ndim == 1 and c.dtype.kind == "f"]
    texts = [c for c in (*sheet.columns.values(), *ignored) if c.ndim == 1 and c.dtype.kind in "OU"]
    if not numbers or (count := len(numbers[0])) < 4:
        return
    ends = {row: slice(row) for row in range(count - _FOOTER_ROWS, count)} | {0: slice(1, None)}
    labels = _labels(texts)
    unlabelled = ~np.isin(np.arange(count), list(labels))
    for above, row in itertools.pairwise([-1, *labels]):
        statistics = _SUM_AND_MEAN + (_OTHERS if labels[row]["other"] else ())
        groups = (unlabelled, slice(above + 1, row))  # For a total, and for a subtotal.
        evidence = (_evidence(numbers, row, group, statistics) for group in groups)
        is_footer = row in ends and not labels[row]["other"]
        if is_footer or any(share >= 0.5 and chance < 0.2 for share, chance in evidence):
            refuse(row, f"{labels[row][0]!r} summarizes other rows")
    for row, others in ends.items():
        lacks_text = any(text[row] == "" and (text[others] != "").all() for text in texts)
        share, chance = _evidence(numbers, row, others, _SUM_AND_MEAN)
        limit = (0.05 if lacks_text else 1e-3) if share == 1 else 1e-6
        if share >= 0.5 and chance < limit:
            refuse(row, "is the total or the mean of the other rows")


def _labels(texts: Iterable[np.ndarray]) -> dict[int, re.Match[str]]:
    """The first and the last few, by row. A word that recurs is a category, but for Subtotal."""
    found: dict[int, re.Match[str]] = {}
    for cells in (column.tolist() for column in texts):
        labels = {
            cell: match
            for cell, count in collections.Counter(cells).items()
            if len(cell) < 50 and (match := _LABEL.fullmatch(cell))
            if count == 1 or "subtotal" in cell.lower().replace("-", "")
        }
        if labels:
            found |= {row: labels[cell] for row, cell in enumerate(cells) if cell in labels}
    rows = sorted(found)
    return {row: found[row] for row in rows[:_MAX_LABELLED] + rows[-_MAX_LABELLED:]}


def _evidence(
    columns: list[np.ndarray], row: int, others: slice | np.ndarray, statistics: Sequence[Statistic]
) -> tuple[float, float]:
    """The share of the row's numbers that are statistics of `others`, and the chance of that."""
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
    return hits / max(tried, 1), chance
