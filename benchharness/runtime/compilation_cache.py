"""Keeps compiled programs in the user's cache folder, for later processes.

JAX makes the keys and serializes the programs. Its own store is replaced, because that one may not
notice damage, and never replaces an entry that a kill has cut short.
"""

import contextlib
import functools
import hashlib
import platform
from pathlib import Path

import jax
from jax._src import compilation_cache
from numpy._core._multiarray_umath import __cpu_features__

from benchharness.runtime.devices import available_cores
from benchharness.runtime.user_cache import cache_folder

_MAX_BYTES = 2**30
_DIGEST_BYTES = hashlib.sha256().digest_size


def enable() -> None:
    """Does nothing if JAX has been given a cache folder, or has its cache turned off."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    if not hasattr(compilation_cache, "get_file_cache"):  # It is private, and may go.
        return
    compilation_cache.get_file_cache = _open  # type: ignore[assignment]
    folder = cache_folder() / "compiled"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


class Store:
    """A file for each program: its hash, then its bytes. What goes wrong is only a miss."""

    def __init__(self, folder: Path, max_bytes: int = _MAX_BYTES) -> None:
        self._path, self._max_bytes = folder, max_bytes
        self._bytes_until_pruning = 0

    def get(self, key: str) -> bytes | None:
        try:
            content = self._file(key).read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            self._file(key).touch()
        digest, program = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        return program if hashlib.sha256(program).digest() == digest else None

    def put(self, key: str, program: bytes) -> None:
        with contextlib.suppress(OSError):
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds code that is run.
            self._file(key).write_bytes(hashlib.sha256(program).digest() + program)
            self._bytes_until_pruning -= len(program)
            if self._bytes_until_pruning < 0:
                self._prune()

    def _prune(self) -> None:
        """Deletes the least recently used."""
        files = [(path.stat(), path) for path in self._path.iterdir()]
        total = 0
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            total += status.st_size
            if total > self._max_bytes:
                path.unlink(missing_ok=True)
        self._bytes_until_pruning = self._max_bytes // 10

    def _file(self, key: str) -> Path:
        return self._path / hashlib.sha256(f"{key} {_processor()}".encode()).hexdigest()


def _open(folder: str) -> tuple[Store, str] | None:
    # Processes that compile together may wait for each other, which one with a hit would not.
    return None if jax.distributed.is_initialized() else (Store(Path(folder)), folder)


@functools.cache
def _processor() -> str:
    """What a program for the CPU depends on. Unlike machines may share one home folder."""
    return f"{platform.machine()} {available_cores()} {__cpu_features__}"
