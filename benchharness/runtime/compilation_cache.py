"""Turns on JAX's persistent compilation cache, in the user's cache folder."""

import contextlib
import hashlib
import os
import platform
import re
import warnings
from pathlib import Path
from typing import Any

import jax

from benchharness.runtime import devices
from benchharness.runtime.user_cache import cache_folder

_MAX_BYTES = 2**30
_JAX_WARNING = re.compile(r"Error \w+ persistent compilation cache entry for '([\w.-]+)'")


def enable() -> None:
    """Does nothing if the user has configured JAX's cache, or if the folder is not writable."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    folder = _folder()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Private: it holds code that is run.
        prune(folder.parent, _MAX_BYTES)
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
        _delete_entries_that_fail(folder)


def disable_for_several_processes() -> None:
    """A process with a cache hit would not wait for the others, and on a CPU it can hang."""
    is_ours = jax.config.values["jax_compilation_cache_dir"] == str(_folder())
    if is_ours or jax.default_backend() == "cpu":
        jax.config.update("jax_enable_compilation_cache", False)


def prune(folder: Path, max_bytes: int) -> None:
    """Deletes the least recently used files.

    JAX's own size limit needs file locks, and a kill between its two writes blocks it for good.
    """
    files = [(path.stat(), path) for path in folder.rglob("*") if path.is_file()]
    for status, path in sorted(files, key=lambda file: -file[0].st_atime):
        max_bytes -= status.st_size
        if max_bytes < 0:
            path.unlink(missing_ok=True)


def _folder() -> Path:
    """One for each kind of CPU, since different machines may share a home folder."""
    cpu = platform.machine(), devices.available_cores(), devices.cpu_info("flags", "Features")
    return cache_folder() / "compiled" / hashlib.sha256(repr(cpu).encode()).hexdigest()[:16]


def _delete_entries_that_fail(folder: Path) -> None:
    """JAX warns of a damaged entry and compiles again, but writes only if the file is gone."""
    show = warnings.showwarning

    def delete_or_show(message: Warning | str, *details: Any, **more: Any) -> None:
        if not (program := _JAX_WARNING.match(str(message))):
            show(message, *details, **more)
            return
        with contextlib.suppress(OSError):
            for entry in folder.glob(f"{program[1]}-*"):
                entry.unlink()

    warnings.showwarning = delete_or_show
