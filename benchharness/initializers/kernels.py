"""Replaces a model's kernels one by one, each with a random key of its own."""

from collections.abc import Callable

import jax

from benchharness.errors import InputError
from benchharness.params.paths import Tree, by_path, map_with_path
from benchharness.params.roles import is_kernel
from benchharness.runtime.cpu.lapack import use_one_lapack_thread


def redraw_kernels(
    params: Tree, key: jax.Array, draw: Callable[[str, jax.Array, jax.Array], jax.Array]
) -> Tree:
    """Each kernel becomes `draw(path, kernel, key)`. Biases, gains and embeddings stay."""
    paths = [path for path, tensor in by_path(params).items() if is_kernel(path, tensor)]
    if not paths:
        raise InputError("this initializer changes kernels, but the model has none. Use noop.")
    # QR rounds differently with threads, which an earlier trial may have turned off.
    use_one_lapack_thread()
    keys = dict(zip(paths, jax.random.split(key, len(paths)), strict=True))

    def redraw(path: str, tensor: jax.Array) -> jax.Array:
        if path not in keys:
            return tensor
        return draw(path, tensor, keys[path]).reshape(tensor.shape).astype(tensor.dtype)

    return map_with_path(redraw, params)
