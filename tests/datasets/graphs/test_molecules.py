import itertools

import flax.linen as nn
import jax
import numpy as np
import pytest

import benchharness as bh
from benchharness.datasets.graphs.packing import unpack
from tests.datasets.written_data import load, prepare_from_catalog, read_all, write
from tests.datasets.written_workloads import SAVED_AS, as_text, contents, molecule_rows

pytest.importorskip("rdkit")

ROWS = molecule_rows()


def molecules(tmp_path, content=ROWS, **hparams):
    content = content if isinstance(content, bytes) else as_text(content).encode()
    return load("molecules", write(tmp_path / "molecules.csv", content), **hparams)


def graphs_in(batch):
    """For each graph: its nodes, and its edges as (sender, receiver, features) within it."""
    g = jax.device_get(unpack(batch["inputs"]))
    for number in range(g.num_graphs):
        rows = np.flatnonzero(g.real_nodes & (g.node_graphs == number))
        inside = g.real_edges & np.isin(g.senders, rows)
        edges = np.c_[g.senders - rows[0], g.receivers - rows[0], g.edges][inside]
        yield g.nodes[rows].tolist(), sorted(edges.tolist())


def test_acetaldehyde_has_the_benchmarks_features(tmp_path):
    batch = read_all(
        molecules(tmp_path, [ROWS[0], *[["CC=O", "1", ""]] * 20], label_columns=ROWS[0][1:]).splits[
            "test"
        ]
    )
    nodes = [[5, 0, 4, 5, 3, 0, 2, 0, 0], [5, 0, 3, 5, 1, 0, 1, 0, 0], [7, 0, 1, 5, 0, 0, 1, 0, 0]]
    edges = [[0, 1, 0, 0, 0], [1, 0, 0, 0, 0], [1, 2, 1, 0, 0], [2, 1, 1, 0, 0]]
    assert list(graphs_in(batch)) == [(nodes, edges)] * 2
    assert (batch["targets"][0].tolist(), batch["weights"][0].tolist()) == ([1, 0], [1, 0])


def test_batches_have_one_shape_and_hold_the_same_graphs_also_when_joined(tmp_path):
    train = molecules(tmp_path).splits["train"]
    batches = [train.read(np.arange(start, start + 8), None) for start in (0, 8)]
    joined = jax.tree.map(lambda *rows: np.stack(rows).reshape(16, *rows[0].shape[1:]), *batches)
    alone = [next(graphs_in(train.read(np.array([i]), None))) for i in range(16)]
    assert list(graphs_in(joined)) == alone


@pytest.mark.slow
@pytest.mark.parametrize("normalizer", ["layer_norm", "batch_norm"])
@pytest.mark.exhaustive
def test_padding_changes_no_output_gradient_or_statistic(tmp_path, normalizer):
    results = []
    for multiplier in (2, 5):
        data = molecules(tmp_path, max_nodes_multiplier=multiplier, max_edges_multiplier=multiplier)
        inputs = data.splits["train"].read(np.arange(8), None)["inputs"]
        sizes = {"latent_dim": 4, "hidden_dims": (4,), "num_message_passing_steps": 2}
        model = bh.registry.models.get("gnn")(data.spec, normalizer=normalizer, **sizes)

        def total(variables, model=model, inputs=inputs):
            rngs = {"dropout": jax.random.key(1)}
            outputs, state = model.apply(variables, inputs, True, rngs=rngs, mutable="batch_stats")
            return outputs.sum(), (outputs, state)

        if not results:
            variables = jax.jit(model.init, static_argnums=2)(jax.random.key(0), inputs, False)
        results.append(jax.jit(jax.grad(total, has_aux=True))(variables))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), *results)


def test_a_batch_too_large_for_its_padding_is_an_error(tmp_path):
    train = molecules(tmp_path, max_nodes_multiplier=0.3).splits["train"]
    with pytest.raises(bh.InputError, match=r"padded to only 16\. Raise max_nodes_multiplier"):
        train.read(np.arange(8), None)


@pytest.mark.parametrize("way", SAVED_AS)
def test_molecules_read_the_same_however_they_were_saved(tmp_path, way):
    floats = [ROWS[0], *([smiles, f"{a}.0", b] for smiles, a, b in ROWS[1:])]
    saved = contents(molecules(tmp_path, SAVED_AS[way](floats)))
    np.testing.assert_equal(saved, contents(molecules(tmp_path)))


def test_words_as_labels_names_and_unparsed_molecules_are_reported_and_change_nothing(tmp_path):
    words = {"0": "Inactive", "1": "ACTIVE", "": "NA"}
    rows = [[f"mol{i}", s, words[a], words[b]] for i, (s, a, b) in enumerate(ROWS[1:])]
    rows[3:3] = [["bad", "C1CC", "active", ""], ["empty", "", "active", ""]]
    with pytest.warns(UserWarning) as caught:
        dressed = contents(molecules(tmp_path, [["name", *ROWS[0]], *rows]))
    np.testing.assert_equal(dressed, contents(molecules(tmp_path)))
    assert str(caught[0].message).endswith("are not used: name.")
    assert "2 of the 42 molecules" in str(caught[1].message)
    assert "lines 5, 6." in str(caught[1].message)


def test_a_stray_label_is_named(tmp_path):
    with pytest.raises(bh.InputError, match=r"molecules\.csv, line 42, column toxic: '2'"):
        molecules(tmp_path, [*ROWS, ["CC", "2", "1"]])


@pytest.mark.slow
def test_molpcba_reads_what_tfds_wrote(tmp_path):
    rng = np.random.default_rng(0)

    def record(size):
        return {
            "num_nodes": [size],
            "node_feat": rng.integers(0, 2, (size, 9)).astype(np.float32),
            "num_edges": [size - 1],
            "edge_feat": rng.integers(0, 2, (size - 1, 3)).astype(np.float32),
            "edge_index": np.c_[np.arange(size - 1), np.arange(1, size)],
            "labels": rng.choice([0, 1, np.nan], 128).astype(np.float32),
        }

    splits = {name: [record(n) for n in range(1, 6)] for name in ("train", "validation", "test")}
    prepare_from_catalog("ogbg_molpcba", tmp_path, splits)
    for _ in ("converted", "cached"):
        batch = read_all(load("ogbg_molpcba", tmp_path).splits["valid"])
        assert sorted(len(nodes) for nodes, _ in graphs_in(batch)) == [1, 2, 3, 4, 5]
        for row, (nodes, edges) in enumerate(graphs_in(batch)):
            written = splits["validation"][len(nodes) - 1]
            both = [np.c_[written["edge_index"][:, ::way], written["edge_feat"]] for way in (1, -1)]
            assert (nodes, edges) == (
                written["node_feat"].tolist(),
                sorted(np.vstack(both).tolist()),
            )
            labels = np.where(batch["weights"][row], batch["targets"][row], np.nan)
            np.testing.assert_array_equal(labels, written["labels"])


def test_no_dense_layer_reads_padding_which_would_enter_its_quantization_bounds(tmp_path):
    data = molecules(tmp_path, max_nodes_multiplier=3, max_edges_multiplier=3)
    inputs = data.splits["train"].read(np.arange(4), None)["inputs"]
    sizes = {"latent_dim": 4, "hidden_dims": (4,), "num_message_passing_steps": 1}
    model = bh.registry.models.get("gnn")(data.spec, **sizes)
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), inputs, False))
    ones = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes)

    @jax.jit
    def inputs_of_layers(variables, inputs):
        seen = {}

        def record(method, args, kwargs, context):
            if isinstance(context.module, nn.Dense) and context.method_name == "__call__":
                seen[context.module.path] = args[0]
            return method(*args, **kwargs)

        with nn.intercept_methods(record):
            model.apply(variables, inputs, False)
        return seen

    seen = jax.device_get(inputs_of_layers(ones, inputs))
    for kind, layer in itertools.product(("nodes", "edges"), ("Dense_0", "Dense_1")):
        rows, real = seen[f"{kind}_0", layer], inputs[f"real_{kind}"].ravel()
        assert rows[real].any()
        assert not rows[~real].any()
