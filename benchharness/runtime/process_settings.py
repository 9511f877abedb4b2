"""Process-wide settings. Commands and workers apply them, but library calls do not."""

import ctypes
import importlib.util
import os
import platform

import jax

from benchharness.runtime import compilation_cache, gpu_memory

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def tune() -> None:
    """Sets up the compilation cache, CPU dispatch and memory. Call it before JAX computes."""
    compilation_cache.enable()
    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        # Handing a small program to another thread takes longer than running it.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    if importlib.util.find_spec("torch"):
        # A bridged optimizer keeps its state on the GPU too, and JAX starts before one is named.
        gpu_memory.take_only_as_needed()
    user_tunes_malloc = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    has_accelerator = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if platform.libc_ver()[0] == "glibc" and not user_tunes_malloc and not has_accelerator:
        _tune_malloc()


def use_only_cpu() -> None:
    """For a command that runs nothing on this machine's devices. Call it before JAX computes.

    Otherwise JAX takes most of a GPU's memory; or without a driver, drops its CUDA plugin with a
    traceback. Unlike JAX_PLATFORMS, this does not reach child processes or Slurm's jobs.
    """
    jax.config.update("jax_platforms", "cpu")


def _tune_malloc() -> None:
    """Makes glibc reuse large blocks.

    XLA allocates scratch memory at every step. Above 32 MB, glibc would `mmap` it each time, and
    the page faults can cost as much as the arithmetic.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    mallopt(_M_ARENA_MAX, 1)  # Only the first arena can hold a block of over 64 MB.
