"""Tells from a file's name which split it belongs to."""

import re
from collections.abc import Iterable
from pathlib import Path


def files_by_split(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """A file is training data unless a word in its name says otherwise. The order is kept."""
    found: dict[str, list[Path]] = {}
    for path in paths:
        words = set(re.split(r"[^a-z]+", path.name.lower()))
        is_valid = words & {"val", "valid", "validation", "dev"}
        split = "valid" if is_valid else "test" if "test" in words else "train"
        found.setdefault(split, []).append(path)
    return found
