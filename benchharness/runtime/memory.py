"""How much memory each device has."""

import contextlib
import functools
import os
from pathlib import Path

import jax
import psutil

from benchharness.errors import InputError

LIMIT_VARIABLE = "BENCHHARNESS_DEVICE_MEMORY_GB"


def device_bytes() -> float:
    """The total, not what is free now, so that a neighbour cannot make a trial be refused."""
    if given := os.environ.get(LIMIT_VARIABLE):
        with contextlib.suppress(ValueError):
            if float(given) > 0:
                return float(given) * 1e9
        raise InputError(f"{LIMIT_VARIABLE} must be a positive number, not {given!r}.")
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"]
    return _host_bytes() / jax.local_device_count()  # Virtual CPU devices share the host's.


def free_device_bytes() -> float:
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats.get("bytes_in_use", 0)
    return free_host_bytes() / jax.local_device_count()


def free_host_bytes() -> float:
    below_limit = max(_host_bytes() - psutil.Process().memory_info().rss, 0)
    return min(psutil.virtual_memory().available, below_limit)


@functools.cache
def _host_bytes() -> int:
    return min([psutil.virtual_memory().total, *cgroup_limits(Path("/"))])


def cgroup_limits(root: Path) -> list[int]:
    """The limits that a container or a Slurm job sets on this process and the groups above it."""
    membership, groups = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, name = line.split(":", 2)
        if controller in ("", "memory"):  # Versions 2 and 1.
            group = Path(name.lstrip("/"))
            limit = "memory.limit_in_bytes" if controller else "memory.max"
            files += [groups / controller / folder / limit for folder in (group, *group.parents)]
    texts = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return [int(text) for text in texts if text.isdecimal()]
