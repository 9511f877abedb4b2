"""Our array handler against Orbax's own."""

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore

from benchharness.storage.orbax_trees import checkpointer

TREE = {
    "step": np.array(3, np.int32),
    "params": {
        "kernel": np.random.default_rng(0).random((300, 70), np.float32).T,
        "zeros": np.zeros(5, np.int8),
        "half": np.arange(6).astype(jnp.bfloat16),
        "flags": np.array([True, False]),
    },
}


def stored_entries(folder):
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": folder.as_uri()}).result()
    return {key: store[key] for key in store.list().result()}


def test_a_checkpoint_holds_the_bytes_that_plain_orbax_writes(tmp_path):
    with checkpointer() as ours, ocp.PyTreeCheckpointer() as plain:
        ours.save(tmp_path / "ours", TREE)
        plain.save(tmp_path / "plain", TREE)
        np.testing.assert_equal(plain.restore(tmp_path / "ours"), TREE)
        np.testing.assert_equal(ours.restore(tmp_path / "plain"), TREE)
    entries = stored_entries(tmp_path / "ours")
    assert len(entries) == 10  # A description and a chunk for each array.
    assert entries == stored_entries(tmp_path / "plain")
    assert (tmp_path / "ours/_METADATA").read_text() == (tmp_path / "plain/_METADATA").read_text()


def test_an_array_of_size_zero_is_refused_by_name(tmp_path):
    with checkpointer() as ours, pytest.raises(ValueError, match="hollow, an array of size zero"):
        ours.save(tmp_path / "ours", TREE | {"hollow": np.zeros((0, 3))})
