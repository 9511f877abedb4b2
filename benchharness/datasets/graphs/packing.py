"""Graphs in memory, packed into batches of one shape."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchharness.datasets.core.dataset import Dataset, DataSpec
from benchharness.datasets.core.splits import Batch, Split, checksum, hold_out_tenths
from benchharness.errors import InputError

ATOM_VOCAB_SIZES = (119, 5, 12, 12, 10, 6, 6, 2, 2)
"""As in the Open Graph Benchmark: element, chirality, degree, charge, hydrogens, radical
electrons, hybridization, aromatic, in a ring."""
BOND_VOCAB_SIZES = (5, 6, 2)
"""Type, stereo, conjugated."""

SUGGESTIONS = {
    "loss": "sigmoid_binary_cross_entropy",
    "metrics": "binary_classification_metrics_ogbg_map",
}

_MARGIN_DEVIATIONS = 6
"""Automatic padding leaves room for this many standard deviations of a batch's size."""


class Graph(NamedTuple):
    """`ends` has each bond once, as two node numbers. A missing label is NaN."""

    nodes: np.ndarray
    edges: np.ndarray
    ends: np.ndarray
    labels: np.ndarray


class JoinedGraphs(NamedTuple):
    """Concatenated graphs. Graph i has the nodes from `node_starts[i]` to `node_starts[i + 1]`."""

    nodes: np.ndarray
    edges: np.ndarray
    ends: np.ndarray
    labels: np.ndarray
    node_starts: np.ndarray
    edge_starts: np.ndarray

    @classmethod
    def of(cls, graphs: Iterable[Graph]) -> "JoinedGraphs":
        nodes, edges, ends, labels = zip(*graphs, strict=True)
        starts = (np.cumsum([0, *map(len, parts)]) for parts in (nodes, edges))
        joined = np.concatenate(nodes), np.concatenate(edges), np.concatenate(ends)
        return cls(*joined, np.stack(labels), *starts)


class _Padding:
    """How many nodes or edges a batch has room for. `sizes` are those of each split's graphs."""

    def __init__(self, what: str, sizes: list[np.ndarray], multiplier: float | None) -> None:
        self._what, self._multiplier = what, multiplier
        self._means = np.array([split.mean() for split in sizes])
        self._deviations = np.array([split.std() for split in sizes])
        self._largest = max(int(split.max()) for split in sizes)

    def per_graph(self, count: int, needed: int) -> int:
        """The width of a row, for a batch of `count` graphs with `needed` nodes or edges."""
        if count == 1:  # Single graphs are also read to find shapes, so any must fit.
            room = float(self._largest)
        elif self._multiplier is not None:
            room = self._multiplier * self._means[0]
        else:
            likely = self._means + _MARGIN_DEVIATIONS * self._deviations / count**0.5
            room = min(likely.max() + self._largest / count, self._largest)
        width = max(math.ceil(room), 1)
        if needed > width * count:
            raise InputError(
                f"a batch of {count} graphs has {needed} {self._what}, but is padded to only "
                f"{width * count}. Raise max_{self._what}_multiplier: "
                f"{math.ceil(self._largest / max(self._means[0], 1e-9))} fits any batch."
            )
        return width


class _Graphs(Split):
    """Concatenates the nodes (and edges) of a batch, pads them, and reshapes to equal rows.

    There are as many rows as graphs, so the first axis can be sharded like any batch. Indices are
    relative to their own row, so they stay valid when the rows of several processes are joined.
    """

    def __init__(self, table: JoinedGraphs, node_padding: _Padding, edge_padding: _Padding) -> None:
        self._table, self._node_padding, self._edge_padding = table, node_padding, edge_padding

    def __len__(self) -> int:
        return len(self._table.labels)

    def read(self, indices: np.ndarray, seeds: np.ndarray | None) -> Batch:
        table, count = self._table, len(indices)
        node_rows, node_graphs = _rows_of(table.node_starts, indices)
        edge_rows, edge_graphs = _rows_of(table.edge_starts, indices)
        ends = table.ends[edge_rows] + np.searchsorted(node_graphs, edge_graphs)[:, None]
        ends = np.stack([ends, ends[:, ::-1]], axis=1).reshape(-1, 2)  # Both directions.
        per_node = self._node_padding.per_graph(count, len(node_rows))
        per_edge = self._edge_padding.per_graph(count, len(ends))
        node_row, edge_row = np.arange(len(node_rows)) // per_node, np.arange(len(ends)) // per_edge
        inputs = {
            "nodes": _padded(table.nodes[node_rows], count, per_node),
            "real_nodes": _padded(np.ones(len(node_rows), bool), count, per_node),
            "node_graphs": _padded((node_graphs - node_row).astype(np.int32), count, per_node),
            "edges": _padded(table.edges[edge_rows].repeat(2, axis=0), count, per_edge),
            "real_edges": _padded(np.ones(len(ends), bool), count, per_edge),
            "ends": _padded(
                (ends - edge_row[:, None] * per_node).astype(np.int32), count, per_edge
            ),
        }
        labels = table.labels[indices]
        return {"inputs": inputs, "targets": np.nan_to_num(labels), "weights": ~np.isnan(labels)}

    def fingerprint(self) -> str:
        return checksum(tuple(self._table))

    def example_hashes(self) -> np.ndarray:
        table = self._table
        starts = table.node_starts, table.edge_starts, table.edge_starts
        parts = (np.split(rows, at[1:-1]) for rows, at in zip(table, starts, strict=False))
        graphs = zip(*parts, table.labels, strict=True)
        return np.array([hash(tuple(array.tobytes() for array in graph)) for graph in graphs])


class Unpacked(NamedTuple):
    """A batch as flat lists of nodes and edges. Padding points at real rows: mask it."""

    num_graphs: int
    nodes: jax.Array
    real_nodes: jax.Array
    node_graphs: jax.Array
    edges: jax.Array
    real_edges: jax.Array
    senders: jax.Array
    receivers: jax.Array


def unpack(packed: Mapping[str, jax.Array]) -> Unpacked:
    count, per_node = packed["real_nodes"].shape
    rows = jnp.arange(count)[:, None]
    absolute = {
        **packed,
        "node_graphs": packed["node_graphs"] + rows,
        "ends": packed["ends"] + rows[..., None] * per_node,
    }
    flat = {name: array.reshape(-1, *array.shape[2:]) for name, array in absolute.items()}
    senders, receivers = flat.pop("ends").T
    return Unpacked(count, senders=senders, receivers=receivers, **flat)


def graph_dataset(
    tables: Mapping[str, JoinedGraphs],
    nodes_multiplier: float | None,
    edges_multiplier: float | None,
) -> Dataset:
    """`tables` begins with `train`. All splits share one padding, and so one compilation."""
    nodes = _Padding("nodes", [np.diff(t.node_starts) for t in tables.values()], nodes_multiplier)
    edges = _Padding(
        "edges", [2 * np.diff(t.edge_starts) for t in tables.values()], edges_multiplier
    )
    # Shuffled, since files are often sorted by size, and a batch of the largest would not fit.
    splits = {name: _Graphs(t, nodes, edges).part(0, len(t.labels)) for name, t in tables.items()}
    spec = DataSpec(
        input_shape=(len(ATOM_VOCAB_SIZES),),
        output_shape=tables["train"].labels.shape[1:],
        input_kind="graphs",
        target_kind="binary",
        vocab_sizes=ATOM_VOCAB_SIZES + BOND_VOCAB_SIZES,
    )
    return Dataset(spec, hold_out_tenths(splits))


def _rows_of(starts: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The table's rows for these graphs, and each row's graph as an index into the batch."""
    sizes = starts[indices + 1] - starts[indices]
    graph_ids = np.arange(len(indices)).repeat(sizes)
    offsets = starts[indices] - (sizes.cumsum() - sizes)
    return np.arange(sizes.sum()) + offsets[graph_ids], graph_ids


def _padded(rows: np.ndarray, count: int, width: int) -> np.ndarray:
    padded = np.zeros((count * width, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows
    return padded.reshape(count, width, *rows.shape[1:])
