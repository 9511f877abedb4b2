"""Divides stacks of matrices among the devices of the current mesh, if there is one."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from benchharness.optimizers.protocol import MESH_AXIS, Sharded
from benchharness.params.paths import Tree
from benchharness.runtime.cpu.lapack import use_one_lapack_thread

Stack = jax.Array | Sharded
"""As the state holds it: whole on every device, or divided."""


def map_rows(function: Callable[..., Tree], *stacks: jax.Array) -> Tree:
    """`vmap`, but a compiled loop on CPU.

    There a program with several large batched decompositions can hang, and a loop is as fast.
    """
    if jax.default_backend() != "cpu":
        return jax.vmap(function)(*stacks)
    use_one_lapack_thread()
    return jax.lax.map(lambda rows: function(*rows), stacks)


def map_divided(function: Callable[..., Tree], *stacks: jax.Array) -> Tree:
    """Like `map_rows`, with each device taking its share of the rows."""
    if _num_devices() == 1:
        return map_rows(function, *stacks)
    rows = PartitionSpec(MESH_AXIS)
    divided = jax.shard_map(
        functools.partial(map_rows, function),
        in_specs=rows,
        out_specs=rows,
        axis_names={MESH_AXIS},
        check_vma=False,
    )
    return jax.tree.map(lambda result: result[: len(stacks[0])], divided(*map(_padded, stacks)))


def replicated(tree: Tree) -> Tree:
    """`tree`, whole on every device, so that no division spreads to what is computed from it."""
    return _placed(tree, PartitionSpec())


def sharded(stack: jax.Array) -> Sharded:
    return Sharded(_placed(_padded(stack), PartitionSpec(MESH_AXIS)), len(stack))


def rows_of(stack: Stack) -> jax.Array:
    """With any padding, which keeps a divided stack in equal shares."""
    return stack.value if isinstance(stack, Sharded) else stack


def whole(stack: Stack) -> jax.Array:
    """All the rows, on every device."""
    if not isinstance(stack, Sharded):
        return stack
    # Without the barrier, the compiler would keep the gathered copy as the state.
    return replicated(jax.lax.optimization_barrier(stack.value))[: stack.count]


def stored_like(stack: Stack, rows: jax.Array) -> Stack:
    """`rows`, placed and padded as `stack` is."""
    if not isinstance(stack, Sharded):
        return replicated(rows)
    rows = _padded(rows, len(stack.value))
    return Sharded(_placed(rows, PartitionSpec(MESH_AXIS)), stack.count)


def _num_devices() -> int:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[MESH_AXIS] if MESH_AXIS in mesh.auto_axes else 1


def _placed(tree: Tree, spec: PartitionSpec) -> Tree:
    return tree if _num_devices() == 1 else jax.lax.with_sharding_constraint(tree, spec)


def _padded(stack: jax.Array, height: int | None = None) -> jax.Array:
    missing = -len(stack) % _num_devices() if height is None else height - len(stack)
    return jnp.pad(stack, [(0, missing)] + [(0, 0)] * (stack.ndim - 1)) if missing else stack
