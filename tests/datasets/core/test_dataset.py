import numpy as np
import pytest
from sklearn.datasets import load_digits

import benchharness as bh
from benchharness.datasets.core.dataset import Location
from benchharness.hyperparameters.schema import SplitSizes
from tests.support import hparams, run

INPUTS, SORTED_LABELS = np.arange(200.0)[:, None], np.arange(200) // 50


def contents(dataset):
    return {name: s.read(np.arange(len(s)), None) for name, s in dataset.splits.items()}


def test_digits_are_scikit_learns_each_in_one_split():
    splits = contents(bh.registry.datasets.get("digits")(Location()))
    assert [len(split["targets"]) for split in splits.values()] == [1197, 300, 300]
    ours = np.vstack(
        [np.c_[s["inputs"].reshape(-1, 64) * 16, s["targets"]] for s in splits.values()]
    )
    assert sorted(ours.tolist()) == sorted(np.c_[load_digits(return_X_y=True)].tolist())


def test_arrays_and_sources_hold_out_the_same_disjoint_tenths():
    arrays = contents(bh.Dataset.from_arrays((INPUTS, SORTED_LABELS)))
    source = list(zip(INPUTS, SORTED_LABELS, strict=True))
    np.testing.assert_equal(contents(bh.Dataset.from_source(source, num_classes=4)), arrays)
    assert [len(split["targets"]) for split in arrays.values()] == [160, 20, 20]
    assert sorted(np.concatenate([s["inputs"][:, 0] for s in arrays.values()])) == list(range(200))


def test_a_smaller_size_is_a_fixed_subset_from_all_over_the_split():
    pair = INPUTS, SORTED_LABELS
    dataset = bh.Dataset.from_arrays(pair, pair, pair)
    small = dataset.limited_to(SplitSizes(train_size=40, test_size=0))
    assert (small.spec.train_size, small.spec.valid_size, small.spec.test_size) == (40, 200, 0)
    assert set(contents(small)["train"]["targets"]) == {0, 1, 2, 3}
    with pytest.raises(bh.InputError, match="valid_size is 201, but there are 200"):
        dataset.limited_to(SplitSizes(valid_size=201))


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ((INPUTS, SORTED_LABELS[1:]), "differ in their number"),
        ((INPUTS, SORTED_LABELS - 1), "count from 0"),
        ((INPUTS * np.nan, SORTED_LABELS), "NaN"),
        ((INPUTS, SORTED_LABELS.astype(str)), "must be numbers"),
        ((INPUTS[:2], SORTED_LABELS[:2]), "too few"),
    ],
)
def test_bad_arrays_are_named(pair, message):
    with pytest.raises(bh.InputError, match=message):
        bh.Dataset.from_arrays(pair)


@pytest.mark.parametrize(
    ("model", "shape", "count"),
    [("fully_connected", [28, 28, 1], 16_020), ("simple_cnn", [32, 32, 3], 104_780)],
)
@pytest.mark.sampled("fully_connected-shape0-16020")
def test_models_have_their_stated_size_and_fit_fake_data(tmp_path, model, shape, count):
    hps = hparams(model=model, dataset="fake", input_shape=shape, batch_size=4, valid_size=4)
    (report,) = run(hps, tmp_path, num_train_steps=10, eval_frequency=10, eval_num_batches=1)
    layers = bh.load_checkpoint(tmp_path)["params"].values()
    assert sum(array.size for layer in layers for array in layer.values()) == count
    assert report["valid/error_rate"] == 0


@pytest.mark.parametrize("label", [3, -1, 1.5])
def test_a_label_that_names_no_class_is_refused_anywhere_in_a_source(label):
    records = [(np.ones(2), label if i == 101 else i % 3) for i in range(200)]
    message = f"example 101 of the train source has the label {label}, but 3 classes"
    with pytest.raises(bh.InputError, match=message):
        bh.Dataset.from_source(records, num_classes=3)
    streamed = bh.Dataset.from_source(range(200), num_classes=3, transform=lambda i, _: records[i])
    with pytest.raises(bh.InputError, match=message):
        contents(streamed)


def test_a_source_without_random_access_is_refused_with_the_way_out():
    records = [(np.ones(2, "f"), n % 2) for n in range(20)]
    with pytest.raises(bh.InputError, match=r"valid source is a generator.* Make a list"):
        bh.Dataset.from_source(records, (record for record in records), num_classes=2)
    loader = pytest.importorskip("torch.utils.data").DataLoader(records, batch_size=4)
    with pytest.raises(bh.InputError, match="Pass its `dataset`"):
        bh.Dataset.from_source(loader, num_classes=2)
