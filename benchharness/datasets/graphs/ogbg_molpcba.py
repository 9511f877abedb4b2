"""The Open Graph Benchmark's molpcba, from TFDS."""

import io

import numpy as np

from benchharness.datasets.core.data_files import cached_bytes
from benchharness.datasets.core.dataset import Dataset, Location
from benchharness.datasets.graphs.packing import (
    ATOM_VOCAB_SIZES,
    BOND_VOCAB_SIZES,
    SUGGESTIONS,
    Graph,
    JoinedGraphs,
    graph_dataset,
)
from benchharness.datasets.tfds.folder import open_tfds
from benchharness.datasets.tfds.record_files import Shards
from benchharness.datasets.tfds.tf_example import read_example
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import Positive
from benchharness.registry import datasets

_SPLIT_NAMES = {"train": "train", "valid": "validation", "test": "test"}
_NUM_TASKS = 128


@datasets.register("ogbg_molpcba", suggests=SUGGESTIONS)
def ogbg_molpcba(
    location: Location,
    *,
    max_nodes_multiplier: Positive | None = None,
    max_edges_multiplier: Positive | None = None,
) -> Dataset:
    """Molecules with 128 binary tasks, in the benchmark's own splits."""
    folder = open_tfds(location, "ogbg_molpcba")
    tables = {split: _table(folder.records(name)) for split, name in _SPLIT_NAMES.items()}
    return graph_dataset(tables, max_nodes_multiplier, max_edges_multiplier)


def _table(shards: Shards) -> JoinedGraphs:
    """Cached, since parsing all the records takes far longer than reading the arrays."""
    content = cached_bytes("graphs-1", shards.paths, lambda: _convert(shards))
    with np.load(io.BytesIO(content)) as arrays:
        return JoinedGraphs(**arrays)


def _convert(shards: Shards) -> bytes:
    if not len(shards):
        raise InputError(f"the TFDS split in {shards.paths} is empty.")
    content = io.BytesIO()
    np.savez(content, **JoinedGraphs.of(_graph(shards, i) for i in range(len(shards)))._asdict())
    return content.getvalue()


def _graph(shards: Shards, index: int) -> Graph:
    stored = read_example(shards, index, ("node_feat", "edge_feat", "edge_index", "labels"))
    widths = len(ATOM_VOCAB_SIZES), len(BOND_VOCAB_SIZES), 2, _NUM_TASKS
    try:
        nodes, edges, ends, (labels,) = (
            np.array(values, np.float32).reshape(-1, width)
            for values, width in zip(stored, widths, strict=True)
        )
        limits = (nodes, ATOM_VOCAB_SIZES), (edges, BOND_VOCAB_SIZES), (ends, len(nodes))
        if len(ends) != len(edges) or not all(((a >= 0) & (a < n)).all() for a, n in limits):
            raise ValueError("a feature or an edge is out of range")
    except ValueError as error:
        raise InputError(
            f"{shards.describe(index)} is not a molecule of molpcba: {error}."
        ) from None
    return Graph(nodes.astype(np.uint8), edges.astype(np.uint8), ends.astype(np.int32), labels)
