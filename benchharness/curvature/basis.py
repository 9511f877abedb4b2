"""The orthonormal Lanczos basis, which takes nearly all of a run's memory."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchharness.errors import InputError
from benchharness.runtime import devices
from benchharness.runtime.memory import free_device_bytes, free_host_bytes

Vector = Any
"""A flat NumPy or JAX array."""

_USABLE_FRACTION = 0.7  # The rest is for the products themselves.


def fits_on_device(num_vectors: int, size: int, itemsize: int = 4, shard_size: int = 0) -> bool:
    """False if the basis must be kept in host memory. Raises if it does not fit there either.

    `shard_size` is the length of one device's shard of a vector, by default `size`.
    """
    needed = num_vectors * size * itemsize
    if num_vectors * (shard_size or size) * itemsize <= _USABLE_FRACTION * free_device_bytes():
        return True
    if needed > (room := _USABLE_FRACTION * free_host_bytes()):
        raise InputError(
            f"a Lanczos basis of {num_vectors:,} vectors of {size:,} numbers takes "
            f"{needed / 1e9:,.1f} GB, and this machine has room for {room / 1e9:,.1f} GB. "
            f"Use at most {int(room / (size * itemsize)):,} Lanczos steps."
        )
    return False


class Basis:
    """If it does not fit on the device, it stays on the host and is copied a vector at a time."""

    def __init__(self, num_vectors: int, like: Vector) -> None:
        shard_size = like.addressable_data(0).size if isinstance(like, jax.Array) else like.size
        self._on_device = fits_on_device(num_vectors, like.size, like.dtype.itemsize, shard_size)
        self.vectors: list[Vector] = []

    def append(self, vector: Vector) -> None:
        self.vectors.append(vector if self._on_device else on_host(vector))

    def project_out(self, vector: Vector, last: int | None = None) -> Vector:
        """Orthogonalizes `vector` against the basis, or against its `last` vectors."""
        project = _project_out if isinstance(vector, np.ndarray) else _project_out_on_device
        for direction in reversed(self.vectors[-last:] if last else self.vectors):
            vector = project(vector, direction)
            if not self._on_device:
                jax.block_until_ready(vector)  # Or the transfers would pile up.
        return vector

    def combine(self, coefficients: np.ndarray) -> Vector:
        terms = (c * v for c, v in zip(coefficients.tolist(), self.vectors, strict=True))
        return sum(terms, 0)


def on_host(vector: Vector) -> np.ndarray:
    return np.array(devices.to_host(vector) if isinstance(vector, jax.Array) else vector)


def dot(one: Vector, other: Vector) -> float:
    return float(_dot(one, other) if isinstance(one, np.ndarray) else _dot_on_device(one, other))


def _dot(one: Vector, other: Vector) -> Vector:
    # Not `@`: `sum` adds pairwise, and accelerators do not run it in reduced precision.
    return (one * other).sum()


def _project_out(vector: Vector, direction: Vector) -> Vector:
    return vector - _dot(vector, direction) * direction


_dot_on_device = jax.jit(_dot)
_project_out_on_device = jax.jit(_project_out)


def norm(vector: Vector) -> float:
    return dot(vector, vector) ** 0.5


def machine_epsilon(vector: Vector) -> float:
    return float(jnp.finfo(vector.dtype).eps)
