"""How a sweep runs its study."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from benchharness.errors import InputError
from benchharness.formats.locations import PathOrBucket
from benchharness.hyperparameters.bounds import NonNegative, Positive, PositiveInt
from benchharness.plan.fields import read_fields
from benchharness.storage.trackers.protocol import TrackerName
from benchharness.studies.executors.slurm.request import minutes_in, read_sbatch_options


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepOptions:
    """The keywords of `run_study`, and the flags of the same names."""

    executor: Literal["local", "ray", "slurm"] = "local"
    ray_address: str | None = None
    slurm_partition: str | None = None
    slurm_time: int | str | None = None
    slurm_max_jobs: PositiveInt | None = None
    slurm_option: tuple[str, ...] = ()
    cpus_per_trial: Positive | None = None
    gpus_per_trial: NonNegative | None = None
    phase: Literal["tune", "retest"] | None = None
    shard: str | None = None
    allow_code_change: bool = False
    confirm: bool = False
    precision: Positive | None = None
    sensitivity: bool | tuple[str, ...] | str | None = None
    tuning_curve: bool | None = None
    reuse: tuple[PathOrBucket, ...] = ()
    tracker: tuple[TrackerName, ...] = ()

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            owner = field.name.partition("_")[0]
            is_given = getattr(self, field.name) != field.default
            if is_given and owner in ("ray", "slurm") and owner != self.executor:
                raise InputError(f"{field.name} needs --executor={owner}.")
        if self.executor == "slurm":
            self._check_slurm()
        index, count = self.shard_numbers
        if index >= count:
            raise InputError(f"shard must be I/N with I from 0 to N - 1, not {self.shard}.")
        if self.shard and not self.phase:
            raise InputError("shard needs --phase=tune, and when all have ended, --phase=retest.")

    def _check_slurm(self) -> None:
        read_sbatch_options(self.slurm_option)
        if self.slurm_time is not None and not self.slurm_minutes:
            raise InputError(
                f"slurm_time must be minutes, H:M:S or D-H:M:S, not {self.slurm_time!r}."
            )
        if not re.fullmatch(r"[\w.,+-]+", self.slurm_partition or "default"):
            raise InputError(f"slurm_partition must be a name, not {self.slurm_partition!r}.")
        for name in ("cpus_per_trial", "gpus_per_trial"):
            if (getattr(self, name) or 0) % 1:
                raise InputError(f"{name} must be a whole number on Slurm.")
        if self.shard:
            raise InputError("shard does not go with --executor=slurm, which runs every trial.")

    @property
    def slurm_minutes(self) -> int | None:
        return minutes_in(str(self.slurm_time))

    @property
    def study_keys(self) -> dict[str, Any]:
        """Those that stand for keys at the top of the file."""
        keys = ("precision", "sensitivity", "tuning_curve")
        return {key: getattr(self, key) for key in keys if getattr(self, key) is not None}

    @property
    def shard_numbers(self) -> tuple[int, int]:
        """I and N of `--shard=I/N`, or (0, 0) if it is malformed."""
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", self.shard or "0/1")
        return (int(match[1]), int(match[2])) if match else (0, 0)


def read_options(given: Mapping[str, Any]) -> SweepOptions:
    """From Python, a single value need not be in a list."""
    repeatable = "tracker", "reuse", "slurm_option"
    listed = {k: [given[k]] for k in repeatable if isinstance(given.get(k), str | Path)}
    return read_fields(SweepOptions, {**given, **listed}, "")
