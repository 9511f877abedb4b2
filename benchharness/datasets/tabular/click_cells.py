"""What the cells of a click log mean, and the record that they are stored as."""

import math
import re
import zlib

import numpy as np

from benchharness.datasets.tabular.cells import MISSING, binary_label, is_missing

COUNTS, CATEGORIES = 13, 26
WIDTH = 1 + COUNTS + CATEGORIES
RECORD = np.dtype([("label", "<f4"), ("counts", "<f4", COUNTS), ("hashes", "<u4", CATEGORIES)])

_GROUPED = re.compile(r"([1-9]\d{0,2}(?:[.,'\s]\d{3})+)(?:[.,]00?)?")


def read_label(cell: str) -> float:
    if (label := binary_label(cell)) is None or math.isnan(label):
        raise ValueError(f"the label must be 0 or 1, not {cell!r:.40}.")
    return label


def read_count(cell: str) -> float:
    """0 for a missing or negative one."""
    return max(_count(cell), 0) if cell else 0


def read_category(cell: str) -> int:
    name = cell.lower()
    return 0 if name in MISSING else zlib.crc32(name.encode())


def _count(cell: str) -> float:
    """Counts are integers, so 1.234 has a thousands separator and 12.0 has a decimal mark."""
    if cell.isdecimal() and len(cell) < 38:
        return int(cell)
    if is_missing(cell):
        return 0
    if (grouped := _GROUPED.fullmatch(cell)) and re.fullmatch(r"\d+[.,]000", cell):
        raise ValueError(f"the count {cell} could have decimals or thousands. Remove the mark.")
    plain = re.sub(r"\D", "", grouped[1]) if grouped else cell.replace(",", ".")
    try:
        value = float(plain.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        value = math.nan
    if not (value.is_integer() and abs(value) < 1e38):
        raise ValueError(f"a count must be a whole number, not {cell!r:.40}.")
    return value
