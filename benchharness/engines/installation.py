"""Hashes of the installed code that a trial's identity leaves out, and that reuse must check."""

import functools
import hashlib
import importlib.metadata
import platform
from pathlib import Path

from benchharness.plan.manifest import digest

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "torch")


@functools.cache
def installation() -> dict[str, str]:
    """`harness` covers what every trial runs, and `packages` all that a plugin might import."""
    source = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        source.update(file.read_bytes())
    versions = {each.name: each.version for each in importlib.metadata.distributions()}
    libraries = [platform.python_version(), *map(versions.get, _LIBRARIES)]
    return {
        "harness": digest([source.hexdigest(), libraries])[:12],
        "packages": digest(sorted(map(str, versions.items())))[:12],
    }
