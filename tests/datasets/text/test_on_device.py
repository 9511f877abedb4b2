"""A small text is kept on the device, and gives the batches that streaming would."""

import numpy as np
import pytest

import benchharness as bh
from benchharness.datasets.core.dataset import Location
from benchharness.datasets.text import windows


def training_split(folder, length):
    letters = np.random.default_rng(length).integers(97, 123, length, np.uint8)
    for name in ("train", "val"):
        (folder / f"{name}.txt").write_bytes(letters.tobytes())
    return bh.registry.datasets.get("text")(Location(folder), max_target_length=8).splits["train"]


@pytest.mark.parametrize("length", [2, 203, 208, 209])
def test_its_arrays_are_the_rows_that_it_would_stream(tmp_path, length):
    split = training_split(tmp_path, length)
    streamed = split.read(np.arange(len(split)), np.zeros((len(split), 2), np.uint64))
    assert split.training_arrays.keys() == streamed.keys()
    for name, rows in streamed.items():
        np.testing.assert_array_equal(split.training_arrays[name], rows, strict=True)


def test_a_large_text_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "_MAX_TOKENS_ON_DEVICE", 100)
    assert training_split(tmp_path, 101).training_arrays is None
