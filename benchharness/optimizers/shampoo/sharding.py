"""Shards stacks of matrices across the devices of the current mesh, if there is one."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from benchharness.params.paths import Tree
from benchharness.runtime import devices
from benchharness.runtime.cpu.lapack import use_one_lapack_thread
from benchharness.runtime.devices import MESH_AXIS, Sharded
from benchharness.runtime.layout import SHARD_AXIS, Layout

Stack = jax.Array | Sharded
"""A stack of matrices in the optimizer's state, either replicated or sharded."""


def map_rows(function: Callable[..., Tree], *stacks: jax.Array) -> Tree:
    """Maps `function` over the first axis: `vmap` on accelerators, and a compiled loop on CPU.

    On CPU, a program with several large batched decompositions can hang, and a loop is as fast.
    """
    if devices.platform() != "cpu":
        return jax.vmap(function)(*stacks)
    use_one_lapack_thread()
    return jax.lax.map(lambda rows: function(*rows), stacks)


def map_sharded(function: Callable[..., Tree], *stacks: jax.Array) -> Tree:
    """Like `map_rows`, with the rows sharded across devices."""
    if _num_devices() == 1:
        return map_rows(function, *stacks)
    rows = _rows()
    mapped = jax.shard_map(
        functools.partial(map_rows, function),
        in_specs=rows,
        out_specs=rows,
        axis_names=set(_axes()),
        check_vma=False,
    )
    return jax.tree.map(lambda result: result[: len(stacks[0])], mapped(*map(_padded, stacks)))


def replicated(tree: Tree) -> Tree:
    """Replicates `tree`, so that XLA does not shard later results, unless the layout does."""
    layout = Layout.tracing()
    return layout.constrain(tree) if layout.shards > 1 else _placed(tree, PartitionSpec())


def sharded(stack: jax.Array) -> Sharded:
    return Sharded(_placed(_padded(stack), _rows()), len(stack))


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
    return Sharded(_placed(rows, _rows()), stack.count)


def _axes() -> tuple[str, ...]:
    """Those of a trial's mesh. A user's own mesh may have others."""
    automatic = jax.sharding.get_abstract_mesh().auto_axes
    return tuple(axis for axis in (MESH_AXIS, SHARD_AXIS) if axis in automatic)


def _rows() -> PartitionSpec:
    return PartitionSpec(_axes())


def _num_devices() -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in _axes())


def _placed(tree: Tree, spec: PartitionSpec) -> Tree:
    return tree if _num_devices() == 1 else jax.lax.with_sharding_constraint(tree, spec)


def _padded(stack: jax.Array, height: int | None = None) -> jax.Array:
    missing = -len(stack) % _num_devices() if height is None else height - len(stack)
    return jnp.pad(stack, [(0, missing)] + [(0, 0)] * (stack.ndim - 1)) if missing else stack
