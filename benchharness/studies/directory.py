"""Opens a study's directory, which may be in a bucket."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from benchharness.errors import InputError
from benchharness.formats.locations import is_in_bucket
from benchharness.storage.buckets import folders
from benchharness.studies.options import SweepOptions


@contextlib.contextmanager
def study_directory(directory: Path, options: SweepOptions, *, dry_run: bool) -> Iterator[Path]:
    """The local folder. Only this machine sees the copy of one in a bucket."""
    is_elsewhere = options.executor not in ("local", "ray") or options.ray_address
    if is_in_bucket(directory) and (is_elsewhere or options.shard):
        raise InputError(
            "a study in a bucket runs on one machine. For Slurm, a Ray cluster or shards, use a "
            "directory on a file system that they share."
        )
    opened = folders.reading(directory, may_be_new=True) if dry_run else folders.writing(directory)
    with opened as local:
        if options.executor == "ray" and not dry_run:
            folders.fetch_unfinished(local)
        yield local
