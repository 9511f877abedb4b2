"""A file lock that keeps a second run from writing to a directory."""

import contextlib
import errno
import fcntl
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from benchharness.errors import InputError
from benchharness.storage.files import UNSUPPORTED, check_writable, writing


class DirectoryInUseError(InputError):
    """Another process holds the lock. The only argument is the directory."""

    def __str__(self) -> str:
        return f"another run is writing to {self.args[0]}. Wait for it, or use another directory."


@contextlib.contextmanager
def writer_lock(directory: Path, *, shared: bool = False) -> Iterator[None]:
    """Creates and locks `directory`. The system frees the lock however the process ends.

    A `shared` lock admits other shared locks, but no exclusive one.
    """
    check_writable(directory)
    with writing(directory / ".lock"):
        directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(directory / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        _acquire(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, directory)
        yield
    finally:
        os.close(descriptor)


def _acquire(descriptor: int, kind: int, directory: Path) -> None:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise DirectoryInUseError(directory) from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, *UNSUPPORTED):
            raise
        warnings.warn(
            f"the file system of {directory} has no locks: a second writer would go unnoticed."
        )
