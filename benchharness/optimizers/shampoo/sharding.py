"""Shards stacks of matrices across the devices of the current mesh, if there is one."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from benchharness.params.paths import Tree
from benchharness.runtime.cpu.lapack import use_one_lapack_thread
from benchharness.runtime.devices import MESH_AXIS, Sharded

Stack = jax.Array | Sharded
"""A stack of matrices in the optimizer's state, either replicated or sharded."""


def map_rows(function: Callable[..., Tree], *stacks: jax.Array) -> Tree:
    """Maps `function` over the first axis: `vmap` on accelerators, and a compiled loop on CPU.

    On CPU, a program with several large batched decompositions can hang, and a loop is as fast.
    """
    if jax.default_backend() != "cpu":
        return jax.vmap(function)(*stacks)
    use_one_lapack_thread()
    return jax.lax.map(lambda rows: function(*rows), stacks)


def map_sharded(function: Callable[..., Tree], *stacks: jax.Array) -> Tree:
    """Like `map_rows`, with the rows sharded across devices."""
    if _num_devices() == 1:
        return map_rows(function, *stacks)
    rows = PartitionSpec(MESH_AXIS)
    mapped = jax.shard_map(
        functools.partial(map_rows, function),
        in_specs=rows,
        out_specs=rows,
        axis_names={MESH_AXIS},
        check_vma=False,
    )
    return jax.tree.map(lambda result: result[: len(stacks[0])], mapped(*map(_padded, stacks)))


def replicated(tree: Tree) -> Tree:
    """Replicates `tree`, so that XLA does not shard later results."""
    return _placed(tree, PartitionSpec())


def sharded(stack: jax.Array) -> Sharded:
    return Sharded(_placed(_padded(stack), PartitionSpec(MESH_AXIS)), len(stack))


def rows_of(stack: Stack) -> jax.Array:
    """The underlying array, including the padding that makes its shards equal in size."""
    return stack.value if isinstance(stack, Sharded) else stack


def gathered(stack: Stack) -> jax.Array:
    """Gathers the stack on every device, without its padding."""
    if not isinstance(stack, Sharded):
        return stack
    # Without the barrier, the compiler would keep the gathered copy as the state.
    return replicated(jax.lax.optimization_barrier(stack.value))[: stack.count]


def stored_like(stack: Stack, rows: jax.Array) -> Stack:
    """`rows`, with the sharding and padding of `stack`."""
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
