"""How a sweep runs its study."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import NonNegative, Positive
from benchharness.plan.fields import read_fields
from benchharness.storage.trackers.protocol import TrackerName


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepOptions:
    """The keywords of `run_study`, and the flags of the same names."""

    executor: Literal["local", "ray"] = "local"
    ray_address: str | None = None
    cpus_per_trial: Positive | None = None
    gpus_per_trial: NonNegative | None = None
    phase: Literal["tune", "retest"] | None = None
    shard: str | None = None
    allow_code_change: bool = False
    confirm: bool = False
    precision: Positive | None = None
    reuse: tuple[Path, ...] = ()
    tracker: tuple[TrackerName, ...] = ()

    def __post_init__(self) -> None:
        if self.ray_address is not None and self.executor != "ray":
            raise InputError("ray_address needs --executor=ray.")
        index, count = self.shard_numbers
        if index >= count:
            raise InputError(f"shard must be I/N with I from 0 to N - 1, not {self.shard}.")
        if self.shard and not self.phase:
            raise InputError("shard needs --phase=tune, and when all have ended, --phase=retest.")

    @property
    def shard_numbers(self) -> tuple[int, int]:
        """I and N of `--shard=I/N`, or (0, 0) if it is malformed."""
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", self.shard or "0/1")
        return (int(match[1]), int(match[2])) if match else (0, 0)


def read_options(given: Mapping[str, Any]) -> SweepOptions:
    """From Python, one tracker or directory need not be in a list."""
    listed = {k: [given[k]] for k in ("tracker", "reuse") if isinstance(given.get(k), str | Path)}
    return read_fields(SweepOptions, {**given, **listed}, "")
