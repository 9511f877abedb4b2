"""Settings for a whole process, which commands and workers may change and the library may not."""

import ctypes
import importlib.util
import os
import platform

import jax

from benchharness.runtime import compilation_cache

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def tune() -> None:
    """Call it before JAX computes anything."""
    compilation_cache.enable()
    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        # Handing a small program to another thread takes longer than running it.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    is_users_choice = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    has_accelerator = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if platform.libc_ver()[0] == "glibc" and not is_users_choice and not has_accelerator:
        _reuse_large_blocks()


def _reuse_large_blocks() -> None:
    """XLA allocates its scratch memory at every step. Past 32 MB, glibc would map it anew each
    time, and the page faults can cost as much as the arithmetic.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    mallopt(_M_ARENA_MAX, 1)  # Only the first arena can hold a block of over 64 MB.
