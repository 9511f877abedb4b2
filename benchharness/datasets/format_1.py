"""How release 395100f chose splits and decimal marks, for the trials that it began."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from benchharness import legacy
from benchharness.errors import InputError
from benchharness.formats.numbers import DecimalMark, are_ambiguous, evident_mark
from benchharness.formats.sheets import Sheet

T = TypeVar("T")

_FOLDERS = {"training": "train", "val": "valid", "validation": "valid", "testing": "test"}
_FOLDERS |= {split: split for split in ("train", "valid", "test")}


def unless_begun(corrected: Callable[[], T], released: Callable[[], T], fault: str) -> T:
    """`corrected()`. For format 1 it is `released()`, with a warning if the two differ."""
    if not legacy.is_active():
        return corrected()
    kept = released()
    try:
        if corrected() != kept:
            legacy.warn(fault)
    except InputError as error:
        legacy.warn(str(error))
    return kept


def files_by_split(paths: Iterable[Path]) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for path in paths:
        words = set(re.split(r"[^a-z]+", path.name.lower()))
        is_valid = words & {"val", "valid", "validation", "dev"}
        split = "valid" if is_valid else "test" if "test" in words else "train"
        found.setdefault(split, []).append(path)
    return found


def split_folders(folders: Iterable[Path]) -> dict[str, Path]:
    return {_FOLDERS[path.name.lower()]: path for path in folders if path.name.lower() in _FOLDERS}


def tfds_splits(names: Sequence[str], usual: Mapping[str, Sequence[str]]) -> dict[str, str]:
    found = {split: [name for name in usual[split] if name in names] for split in usual}
    return {split: present[0] for split, present in found.items() if present}


def click_logs(paths: list[Path]) -> list[Path]:
    """Parts of days, such as day_0_00, were not seen, and nor were logs compressed with xz."""
    if any(p.suffix.lower() == ".xz" for p in paths) and legacy.keeps(".xz logs are left out"):
        paths = [path for path in paths if path.suffix.lower() != ".xz"]
    seen = [p for p in paths if not re.fullmatch(r"day_\d+[_-][\d_-]+(\.gz)?", p.name.lower())]
    if seen and seen != paths and legacy.keeps("click logs named like day_0_00 are left out"):
        return seen
    return paths


def decimal_mark(sheet: Sheet, corrected: Callable[[], DecimalMark]) -> DecimalMark:
    """Cells of text columns counted as evidence too."""
    if not legacy.is_active():
        return corrected()
    mark = evident_mark(itertools.chain(*sheet.columns.values())) or "."
    if not any(are_ambiguous(cells).any() for cells in sheet.columns.values()):
        return mark
    fault = f"a text column of {sheet.path} decides whether 1.234 has decimals or thousands"
    return unless_begun(corrected, lambda: mark, fault)
