"""Atomic writes: after a crash, a file has either its new content or its old."""

import contextlib
import errno
import json
import math
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchharness.errors import InputError

UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, 524)
"""How file systems say that they lack an operation. 524 is Linux's ENOTSUPP, from Cray's DVS."""


class WriteError(OSError):
    """The disk refused a write, as when it is full."""

    @classmethod
    def about(cls, path: Path, reason: object) -> "WriteError":
        return cls(
            f"cannot save {path}: {reason}. What was saved before is intact, and the same command "
            "goes on from there."
        )


forbidden: dict[Path, WriteError] = {}
"""Folders that another writer has taken over, with the error that ends this one."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an `OSError` into a `WriteError` that names `path`."""
    for folder, error in list(forbidden.items()):
        if path.is_relative_to(folder):
            raise error
    try:
        yield
    except OSError as error:
        raise WriteError.about(path, error.strerror or error) from error


def check_writable(directory: Path) -> None:
    """Raises `InputError` unless `directory` can be written to, or created."""
    nearest = next(p for p in (directory, *directory.absolute().parents) if os.path.lexists(p))
    subject = "it" if nearest == directory else nearest
    if not nearest.is_dir():
        raise InputError(f"cannot write to {directory}: {subject} is not a directory.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {directory}: {subject} is read-only.")


def write_atomically(path: Path, content: str | bytes) -> None:
    # Not the process id, which shards on different hosts or in containers may share.
    staged = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with staged.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            staged.replace(path)
        except OSError:
            staged.unlink(missing_ok=True)
            raise
        sync(path.parent)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, to_json(value) + "\n")


def to_json(value: Any, indent: int | None = 2) -> str:
    """Standard JSON, which has no NaN or infinity: those become null."""
    return json.dumps(_finite(value), indent=indent, sort_keys=True)


def sync(path: Path) -> None:
    """Flushes a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
