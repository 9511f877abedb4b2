"""Splits tensors into blocks, and stacks all the model's blocks of the same shape.

Each stack is processed by one batched operation, so compile time does not grow with the number of
blocks.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from benchharness.params.paths import Tree

Shape = tuple[int, ...]

Factors = Mapping[str, jax.Array]
"""One array for each axis of each block, such as a statistic or a root, stacked by `Kind.name`."""


class Kind(NamedTuple):
    """The block axes of one `size` in blocks of one `rank`. Their roots are computed as a batch."""

    size: int
    rank: int

    @property
    def name(self) -> str:
        return f"size{self.size}_rank{self.rank}"


def merged_shape(shape: Shape, limit: int) -> Shape:
    """Merges adjacent axes, from the left, while the merged size stays within `limit`."""
    merged: list[int] = []
    for size in shape:
        if merged and merged[-1] * size <= limit:
            merged[-1] *= size
        elif size > 1:
            merged.append(size)
    return tuple(merged) or (1,)


class _Run(NamedTuple):
    """`pieces` consecutive blocks of length `size` along one axis, beginning at `start`."""

    start: int
    pieces: int
    size: int


def _runs(length: int, block_size: int) -> list[_Run]:
    whole, remainder = divmod(length, block_size)
    runs = [_Run(0, whole, block_size), _Run(whole * block_size, 1, remainder)]
    return [run for run in runs if run.pieces and run.size]


@dataclasses.dataclass(frozen=True)
class _Region:
    """A part of a tensor with equally shaped blocks, which start at row `first` of their stack."""

    runs: Sequence[_Run]
    first: int

    @property
    def block_shape(self) -> Shape:
        return tuple(run.size for run in self.runs)

    @property
    def num_blocks(self) -> int:
        return math.prod(run.pieces for run in self.runs)

    def cut(self, tensor: jax.Array) -> jax.Array:
        part = tensor[tuple(slice(r.start, r.start + r.pieces * r.size) for r in self.runs)]
        grid = part.reshape([side for run in self.runs for side in (run.pieces, run.size)])
        pieces_first = [*range(0, grid.ndim, 2), *range(1, grid.ndim, 2)]
        return grid.transpose(pieces_first).reshape(-1, *self.block_shape)

    def glue(self, stack: jax.Array) -> jax.Array:
        rank = len(self.runs)
        blocks = stack[self.first : self.first + self.num_blocks]
        grid = blocks.reshape(*(run.pieces for run in self.runs), *self.block_shape)
        interleaved = [axis for i in range(rank) for axis in (i, rank + i)]
        return grid.transpose(interleaved).reshape([run.pieces * run.size for run in self.runs])


class Blocking:
    """Maps the tensors of a tree to stacks of blocks and back. It depends only on shapes.

    Attributes:
        is_blocked: For each leaf, False if it is a scalar or has an axis longer than `max_side`.
        counts: The number of block axes of each `Kind`.
    """

    def __init__(
        self, tree: Tree, block_size: int, merge_limit: int | None, max_side: int | None
    ) -> None:
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]
        longest = math.inf if max_side is None else max_side
        self.is_blocked = [bool(s) and 0 < min(s) <= max(s) <= longest for s in shapes]
        self._shapes = {
            index: merged_shape(shape, merge_limit) if merge_limit else shape
            for index, shape in enumerate(shapes)
            if self.is_blocked[index]
        }
        self._regions: dict[int, list[_Region]] = collections.defaultdict(list)
        heights: collections.Counter[Shape] = collections.Counter()
        for index, shape in self._shapes.items():
            for runs in itertools.product(*(_runs(length, block_size) for length in shape)):
                region = _Region(runs, heights[tuple(run.size for run in runs)])
                heights[region.block_shape] += region.num_blocks
                self._regions[index].append(region)

        self.counts: collections.Counter[Kind] = collections.Counter()
        self._rows: dict[tuple[Shape, int], tuple[str, slice]] = {}
        for shape, height in heights.items():
            for axis, size in enumerate(shape):
                kind = Kind(size, len(shape))
                first = self.counts[kind]
                self._rows[shape, axis] = kind.name, slice(first, first + height)
                self.counts[kind] += height

    def measure(self, tree: Tree, function: Callable[[jax.Array, int], jax.Array]) -> Factors:
        """Computes `function(blocks, axis)` for every block axis. `blocks` is stacked on axis 0."""
        stacks = self._split(tree)
        parts = collections.defaultdict(list)
        for (shape, axis), (name, _) in self._rows.items():
            parts[name].append(function(stacks[shape], axis + 1))
        return {name: jnp.concatenate(arrays) for name, arrays in parts.items()}

    def transform(
        self, tree: Tree, factors: Factors, function: Callable[[jax.Array, jax.Array, int], Tree]
    ) -> Tree:
        """Applies `function(blocks, factors, axis)` along each axis of the blocked tensors."""
        stacks = self._split(tree)
        for (shape, axis), (name, rows) in self._rows.items():
            stacks[shape] = function(stacks[shape], factors[name][rows], axis + 1)
        leaves, structure = jax.tree.flatten(tree)
        for index, regions in self._regions.items():
            leaves[index] = _assemble(regions, stacks).reshape(leaves[index].shape)
        return jax.tree.unflatten(structure, leaves)

    def _split(self, tree: Tree) -> dict[Shape, jax.Array]:
        leaves = jax.tree.leaves(tree)
        parts = collections.defaultdict(list)
        for index, regions in self._regions.items():
            tensor = leaves[index].reshape(self._shapes[index])
            for region in regions:
                parts[region.block_shape].append(region.cut(tensor))
        return {shape: jnp.concatenate(blocks) for shape, blocks in parts.items()}


def _assemble(
    regions: Sequence[_Region], stacks: Mapping[Shape, jax.Array], axis: int = 0
) -> jax.Array:
    if len(regions) == 1:
        return regions[0].glue(stacks[regions[0].block_shape])
    slabs = itertools.groupby(regions, lambda region: region.runs[axis])
    return jnp.concatenate([_assemble(list(slab), stacks, axis + 1) for _, slab in slabs], axis)
