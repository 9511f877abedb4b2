"""Equal examples fall in one split."""

import itertools

import numpy as np
import pandas as pd
import pytest

import benchharness as bh
from tests.datasets.written_data import load, read_all


def as_table(tmp_path, inputs, labels, **hparams):
    pd.DataFrame(inputs).add_prefix("x").assign(label=labels).to_csv(tmp_path / "t.csv")
    return load("table", tmp_path / "t.csv", target_column="label", standardize=False, **hparams)


def rows_of(dataset):
    return [[*map(tuple, read_all(split)["inputs"].tolist())] for split in dataset.splits.values()]


@pytest.mark.parametrize("form", ["arrays", "table", "stratified"])
@pytest.mark.parametrize("most", [2, 8])
def test_no_held_out_example_is_trained_on_and_none_is_lost(tmp_path, form, most):
    rng = np.random.default_rng(most)
    order = rng.permutation(np.repeat(np.arange(200), rng.integers(1, most + 1, 200)))
    inputs, labels = rng.integers(10**6, size=(200, 2))[order], rng.integers(3, size=200)[order]
    if form == "arrays":
        dataset = bh.Dataset.from_arrays((inputs, labels))
    else:
        dataset = as_table(tmp_path, inputs, labels, stratify=form == "stratified")
    splits = rows_of(dataset)
    assert sorted(itertools.chain(*splits)) == sorted(map(tuple, inputs.tolist()))
    assert [len(set(rows)) for rows in splits] == pytest.approx([160, 20, 20], abs=2)
    assert sum(len(set(rows)) for rows in splits) == 200


def test_the_common_cases_of_a_few_categories_are_in_every_split(tmp_path):
    inputs = np.random.default_rng(0).integers(2, size=(2000, 4))
    splits = rows_of(as_table(tmp_path, inputs, inputs.sum(1) % 2))
    assert [(len(rows), len(set(rows))) for rows in splits] == [(1600, 16), (200, 16), (200, 16)]


def test_equal_molecules_stay_together(tmp_path):
    pytest.importorskip("rdkit")
    rows = "".join(f"{'C' * length},{length % 2}\n" for length in [*range(1, 41)] * 2)
    (tmp_path / "m.csv").write_text("smiles,toxic\n" + rows)
    sizes = [
        [split.read(np.array([i]), None)["inputs"]["real_nodes"].sum() for i in range(len(split))]
        for split in load("molecules", tmp_path / "m.csv").splits.values()
    ]
    assert [(len(own), len(set(own))) for own in sizes] == [(64, 32), (8, 4), (8, 4)]
