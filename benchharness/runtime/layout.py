"""How a trial's tensors are sharded: a mesh, and a rule from a tensor's shape to its sharding.

The rule sees only shapes, so it serves any model and any optimizer: state that is shaped like a
parameter is sharded like it.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from benchharness.errors import InputError
from benchharness.params.paths import Tree
from benchharness.runtime import devices

SHARD_AXIS = "param_shards"
_MIN_SHARDED_VECTOR = 2**14
"""Shorter vectors stay replicated: the all-gather would cost more than the memory saved."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """With sharded parameters, the mesh has the axes (replicas, shards). Batches use both."""

    mesh: Mesh | AbstractMesh

    @classmethod
    def of(cls, param_shards: int | Literal["all"]) -> "Layout":
        flat_mesh = devices.mesh()
        shards = flat_mesh.size if param_shards == "all" else param_shards
        if flat_mesh.size % shards:
            divisors = [str(n) for n in range(1, flat_mesh.size + 1) if flat_mesh.size % n == 0]
            raise InputError(
                f"param_shards is {shards}, which does not divide the number of devices "
                f"({flat_mesh.size}). Use {', '.join(divisors)} or all."
            )
        return cls(_two_axis_mesh(flat_mesh, shards) if shards > 1 else flat_mesh)

    @classmethod
    def holding(cls, tree: Tree) -> "Layout":
        """The layout of the arrays or shardings in `tree`."""
        for leaf in jax.tree.leaves(tree):
            mesh = getattr(getattr(leaf, "sharding", leaf), "mesh", None)
            if isinstance(mesh, Mesh) and SHARD_AXIS in mesh.axis_names:
                return cls(mesh)
        return cls(devices.mesh())

    @classmethod
    def tracing(cls) -> "Layout":
        """The layout of the program being traced."""
        return cls(jax.sharding.get_abstract_mesh())

    @property
    def shards(self) -> int:
        return self.mesh.shape.get(SHARD_AXIS, 1)

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def in_use(self) -> contextlib.AbstractContextManager:
        """A context in which programs are traced and compiled for this mesh."""
        assert isinstance(self.mesh, Mesh)
        return jax.set_mesh(self.mesh)

    def rows(self, axis: int = 0) -> NamedSharding:
        """Sharded over all devices along `axis`, as a batch is."""
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, self.mesh.axis_names))

    def of_shape(self, shape: tuple[int, ...]) -> NamedSharding:
        """Sharded along the longest axis that divides evenly, or else replicated."""
        is_small = sum(size > 1 for size in shape) < 2 and math.prod(shape) < _MIN_SHARDED_VECTOR
        axes = [axis for axis, size in enumerate(shape) if size % self.shards == 0]
        if self.shards == 1 or is_small or not axes or 0 in shape:
            return self.replicated
        longest = max(axes, key=lambda axis: shape[axis])
        return NamedSharding(self.mesh, PartitionSpec(*[None] * longest, SHARD_AXIS))

    def shardings(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: self.of_shape(leaf.shape), tree)

    def place(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: devices.place(leaf, self.of_shape(leaf.shape)), tree)

    def constrain(self, tree: Tree) -> Tree:
        """Under `jit`, constrains each leaf of `tree` to the sharding for its shape."""
        if self.shards == 1:
            return tree
        return jax.lax.with_sharding_constraint(tree, self.shardings(tree))

    def sharding_activations(self, inputs: Tree) -> contextlib.AbstractContextManager:
        """Keeps the output of each Linen module sharded along the batch axis.

        XLA then gathers each weight where it is used, as FSDP does. Left to itself, it would pass
        the weights' sharding on to the activations, and move those, which are far larger.
        """
        if self.shards == 1:
            return contextlib.nullcontext()
        batch_size = len(jax.tree.leaves(inputs)[0])

        def shard_batch_axis(x: Any) -> Any:
            has_rows = isinstance(x, jax.Array) and x.ndim > 1 and len(x) == batch_size
            if not has_rows or batch_size % self.mesh.size:
                return x
            return jax.lax.with_sharding_constraint(x, self.rows())

        def call(method: Callable[..., Tree], args: Any, kwargs: Any, context: Any) -> Tree:
            outputs = method(*args, **kwargs)
            return (
                jax.tree.map(shard_batch_axis, outputs)
                if context.method_name == "__call__"
                else outputs
            )

        return nn.intercept_methods(call)

    def adopted(self, sharding: Any) -> Any:
        """Converts a sharding on the one-axis mesh to the equivalent one on this mesh."""
        if (
            self.shards == 1
            or not isinstance(sharding, NamedSharding)
            or sharding.mesh == self.mesh
        ):
            return sharding
        names = (name and self.mesh.axis_names for name in sharding.spec)
        return NamedSharding(self.mesh, PartitionSpec(*names))


@functools.cache
def _two_axis_mesh(flat_mesh: Mesh, shards: int) -> Mesh:
    # Neighbouring devices, which have the fastest links, share one copy of the state.
    grid = flat_mesh.devices.reshape(-1, shards)
    return Mesh(grid, (devices.MESH_AXIS, SHARD_AXIS), axis_types=(AxisType.Auto,) * 2)
