"""The arrays of a sharded checkpoint: each process writes, and reads, only its devices' pieces.

`process_N/` is an Orbax tree of that process's pieces, and `process_N.json` says for each which
block of which array it is, with a checksum. The processes never wait for each other here, so a
failure in one cannot hang the rest.
"""

import collections
import dataclasses
import json
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchharness.runtime.layout import Layout
from benchharness.storage.array_folders import read_tree, write_tree
from benchharness.storage.files import sync, write_atomically

_BYTES_AT_ONCE = 2**30

Block = tuple[tuple[int, int], ...]
"""The start and stop along each axis."""


@dataclasses.dataclass(frozen=True)
class Piece:
    """A block of the array at `path`, whose whole has this `shape`."""

    path: str
    shape: tuple[int, ...]
    block: Block
    values: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Entry:
    folder: str
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    block: Block
    checksum: int


def own_pieces(arrays: Mapping[str, jax.Array]) -> list[Piece]:
    """Host copies, which outlive the arrays. Of several replicas, only the first is taken."""
    shards = [
        (path, array.shape, shard.index, shard.data)
        for path, array in arrays.items()
        for shard in array.addressable_shards
        if shard.replica_id == 0
    ]
    for *_, data in shards:
        data.copy_to_host_async()
    return [
        Piece(path, shape, _block(index, shape), np.array(data, order="C"))
        for path, shape, index, data in shards
    ]


def write_pieces(checkpoint: Path, pieces: Sequence[Piece]) -> None:
    folder = checkpoint / f"process_{jax.process_index()}"
    by_key = {f"piece_{number}": piece for number, piece in enumerate(pieces)}
    if pieces:
        write_tree(folder, {key: piece.values for key, piece in by_key.items()})
        for written in (*folder.rglob("*"), folder):
            sync(written)
    index = {
        key: {
            "path": piece.path,
            "shape": piece.shape,
            "dtype": piece.values.dtype.name,
            "block": piece.block,
            "checksum": _checksum(piece.path, piece.block, piece.values),
        }
        for key, piece in by_key.items()
    }
    write_atomically(folder.with_suffix(".json"), json.dumps(index))


def read_arrays(
    checkpoint: Path, num_processes: int, layout: Layout | None
) -> dict[str, np.ndarray | jax.Array]:
    """On the devices of a sharded `layout`, or else whole on the host. Raises if any is damaged."""
    entries = _read_index(checkpoint, num_processes)
    arrays: dict[str, np.ndarray | jax.Array] = {}
    for paths in _in_batches(entries):
        shapes = {path: entries[path][0].shape for path in paths}
        wanted = {path: _wanted_blocks(shape, layout) for path, shape in shapes.items()}
        needed = [
            (path, entry)
            for path in paths
            for entry in entries[path]
            if any(_overlap(entry.block, block) is not None for block in wanted[path])
        ]
        pieces = _read_pieces(checkpoint, needed)
        for path, shape in shapes.items():
            blocks = {block: _assembled(block, pieces[path]) for block in wanted[path]}
            arrays[path] = _joined(shape, blocks, layout)
    return arrays


def _read_index(checkpoint: Path, num_processes: int) -> dict[str, list[_Entry]]:
    entries = collections.defaultdict(list)
    for folder in (f"process_{number}" for number in range(num_processes)):
        for key, at in json.loads((checkpoint / f"{folder}.json").read_bytes()).items():
            shape, block = tuple(at["shape"]), tuple(map(tuple, at["block"]))
            entry = _Entry(folder, key, shape, jnp.dtype(at["dtype"]), block, at["checksum"])
            entries[at["path"]].append(entry)
    for path, own in entries.items():
        # Distinct, or a copy of one process's files could stand in for another's.
        shape, blocks = own[0].shape, {entry.block for entry in own}
        inside = (_overlap(block, tuple((0, size) for size in shape)) for block in blocks)
        if sum(_size(block) for block in inside if block is not None) != math.prod(shape):
            raise ValueError(f"pieces of {path} are missing")
    return entries


def _in_batches(entries: Mapping[str, list[_Entry]]) -> Iterator[list[str]]:
    """Each read costs Orbax some time, and all that it returns is in the host's memory at once."""
    paths, size = [], 0
    for path, (first, *_) in entries.items():
        paths.append(path)
        size += math.prod(first.shape) * first.dtype.itemsize
        if size >= _BYTES_AT_ONCE:
            yield paths
            paths, size = [], 0
    yield paths


def _read_pieces(checkpoint: Path, needed: list[tuple[str, _Entry]]) -> dict[str, list[Piece]]:
    pieces = collections.defaultdict(list)
    for folder in sorted({entry.folder for _, entry in needed}):
        own = [(path, entry) for path, entry in needed if entry.folder == folder]
        tree = read_tree(checkpoint / folder, only=(entry.key for _, entry in own))
        for path, entry in own:
            values = np.asarray(tree[entry.key])
            if _checksum(path, entry.block, values) != entry.checksum:
                raise ValueError(f"the checksum of {path} does not match")
            pieces[path].append(Piece(path, entry.shape, entry.block, values))
    return pieces


def _wanted_blocks(shape: tuple[int, ...], layout: Layout | None) -> set[Block]:
    if layout is None or layout.shards == 1:
        return {tuple((0, size) for size in shape)}
    indices = layout.of_shape(shape).addressable_devices_indices_map(shape).values()
    return {_block(index, shape) for index in indices}


def _assembled(block: Block, pieces: Sequence[Piece]) -> np.ndarray:
    def within(outer: Block, inner: Block) -> tuple[slice, ...]:
        return tuple(slice(a - at, b - at) for (at, _), (a, b) in zip(outer, inner, strict=True))

    values = np.empty([stop - start for start, stop in block], pieces[0].values.dtype)
    for piece in pieces:
        if (shared := _overlap(piece.block, block)) is not None:
            values[within(block, shared)] = piece.values[within(piece.block, shared)]
    return values


def _joined(
    shape: tuple[int, ...], blocks: Mapping[Block, np.ndarray], layout: Layout | None
) -> np.ndarray | jax.Array:
    if layout is None or layout.shards == 1:
        [whole] = blocks.values()
        return whole
    sharding = layout.of_shape(shape)
    return jax.make_array_from_callback(shape, sharding, lambda at: blocks[_block(at, shape)])


def _block(index: Sequence[slice] | None, shape: tuple[int, ...]) -> Block:
    return tuple(part.indices(size)[:2] for part, size in zip(index or (), shape, strict=True))


def _overlap(one: Block, other: Block) -> Block | None:
    shared = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return shared if all(start < stop for start, stop in shared) else None


def _size(block: Block) -> int:
    return math.prod(stop - start for start, stop in block)


def _checksum(path: str, block: Block, values: np.ndarray) -> int:
    place = zlib.crc32(json.dumps([path, block]).encode())
    return zlib.crc32(values.reshape(-1).view(np.uint8).data, place)
