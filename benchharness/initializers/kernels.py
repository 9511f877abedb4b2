"""Redraws a model's kernels, each with a separate random key."""

from collections.abc import Callable

import jax

from benchharness.errors import InputError
from benchharness.params.paths import Tree, by_path, map_with_path
from benchharness.params.roles import is_kernel
from benchharness.runtime.cpu.lapack import use_one_lapack_thread


def redraw_kernels(
    params: Tree, key: jax.Array, draw: Callable[[str, jax.Array, jax.Array], jax.Array]
) -> Tree:
    """Replaces each kernel by `draw(path, kernel, key)`. Keeps biases, gains and embeddings."""
    paths = [path for path, tensor in by_path(params).items() if is_kernel(path, tensor)]
    if not paths:
        raise InputError("this initializer changes kernels, but the model has none. Use noop.")
    # QR's rounding depends on the thread count, which an earlier trial may have set to 1.
    use_one_lapack_thread()
    keys = dict(zip(paths, jax.random.split(key, len(paths)), strict=True))

    def redraw(path: str, tensor: jax.Array) -> jax.Array:
        if path not in keys:
            return tensor
        return draw(path, tensor, keys[path]).reshape(tensor.shape).astype(tensor.dtype)

    return map_with_path(redraw, params)
