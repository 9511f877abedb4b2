"""What each of a study's jobs asks Slurm for, as the user wrote it."""

import math
import re
from collections.abc import Iterable

from benchharness.errors import InputError

_FLAGS = {"partition": "slurm_partition", "time": "slurm_time", "cpus-per-task": "cpus_per_trial"}
RESERVED = {
    *("job-name", "array", "nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "signal"),
    *("requeue", "no-requeue", "output", "error", "chdir", "clusters", "wait", "wrap"),
    *("parsable", "quiet", "test-only"),
}
"""The executor sets these, or could not follow a job that had them."""


def read_sbatch_options(texts: Iterable[str]) -> dict[str, str | bool]:
    """From `mem=50G`, `--mem=50G` or `exclusive`."""
    options: dict[str, str | bool] = {}
    for text in texts:
        match = re.fullmatch(r"(?:--)?([a-z][a-z_-]+)(?:[= ](.+))?", text.strip())
        if not (match and text.isprintable()):
            raise InputError(
                f"slurm_option must be a long option of sbatch, such as mem=50G, not {text!r}."
            )
        name = match[1].replace("_", "-")
        if name in _FLAGS:
            raise InputError(f"slurm_option cannot set {name}. Use --{_FLAGS[name]}.")
        if name in RESERVED:
            raise InputError(
                f"slurm_option cannot set {name}: each job is one process on one node, which the "
                "executor names, logs, stops and replaces."
            )
        if name in options:
            raise InputError(f"slurm_option has {name} twice.")
        options[name] = match[2] or True
    return options


def minutes_in(text: str) -> int | None:
    """A time as Slurm writes it: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. None for anything else."""
    if not (match := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,7}(?::\d{1,4}){0,2})", text.strip())):
        return None
    days, parts = match[1], [*map(int, match[2].split(":"))]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(days or 0) + sum(map(math.prod, zip(parts, units, strict=False)))
    return math.ceil(seconds / 60)
