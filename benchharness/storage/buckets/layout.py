"""What a mirror must know of a directory's files: which of them vouch for which others.

A checkpoint's `progress.json` vouches for its arrays, and for the rows before it. A finished
trial's `meta_data.json` vouches for the trial, and a report for all trials.
"""

import json
import re
from collections.abc import Iterable

METADATA, PROGRESS = "meta_data.json", "progress.json"

_CHECKPOINT = re.compile(r"(latest|checkpoints)/ckpt_\d+/")
_BULKY = re.compile(r"(output|profile|tensorboard|wandb|(latest|checkpoints)/damaged_\d+)/")


class Layout:
    """Of a set of keys. A folder is written with a slash at its end."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._trials = {key.removesuffix(METADATA) for key in keys if _name(key) == METADATA}

    def trial(self, key: str) -> str | None:
        """The outermost, since a command's output may hold anything."""
        folders = (key[: slash.end()] for slash in re.finditer("^|/", key))
        return next((folder for folder in folders if folder in self._trials), None)

    def checkpoint(self, key: str) -> str | None:
        match = self._within_trial(_CHECKPOINT, key)
        return key[: match.end()] if match else None

    def is_metadata(self, key: str) -> bool:
        return _name(key) == METADATA and self.trial(key) == key.removesuffix(METADATA)

    def is_progress(self, key: str) -> bool:
        return _name(key) == PROGRESS and self.checkpoint(key) == key.removesuffix(PROGRESS)

    def is_array(self, key: str) -> bool:
        return self.checkpoint(key) is not None and not self.is_progress(key)

    def is_bulky(self, key: str) -> bool:
        """Nothing reads these files again."""
        return bool(self._within_trial(_BULKY, key))

    def is_report(self, key: str) -> bool:
        is_table = key.endswith(".csv") and not is_rows(key)
        return (is_table or _name(key) == "report.html") and self.trial(key) is None

    def _within_trial(self, pattern: re.Pattern[str], key: str) -> re.Match[str] | None:
        trial = self.trial(key)
        return None if trial is None else pattern.match(key, len(trial))


def is_rows(key: str) -> bool:
    return key.endswith("measurements.csv")


def is_mark(key: str) -> bool:
    """A hidden file says who wrote the files that follow it."""
    return _name(key).startswith(".")


def is_private(name: str) -> bool:
    """Whether a file or folder of this name stays where it is: a lock, or half-written."""
    is_staged = name.startswith((".staging", ".export-")) or (name[0], name[-4:]) == (".", ".tmp")
    return is_staged or name in (".lock", ".lease", "__pycache__")


def reopened(metadata: bytes) -> bytes:
    """As it was while the trial ran."""
    content = json.loads(metadata) | {"status": "incomplete", "stop_reason": None}
    return json.dumps(content, indent=2, sort_keys=True).encode() + b"\n"


def _name(key: str) -> str:
    return key.rpartition("/")[2]
