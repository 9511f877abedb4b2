import re
import sys

import h5py
import numpy as np
import pytest

import benchharness as bh
from benchharness.datasets.mri.undersampling import column_mask
from tests.datasets.written_data import load, offline_tfds, read_all
from tests.datasets.written_recordings import phantom, write_fastmri, write_volume


def mri(root):
    return load("fastmri", root, image_size=16)


def centred_inverse_dft(size):
    places = np.arange(size) - size // 2
    return np.exp(2j * np.pi * np.outer(places, places) / size) / np.sqrt(size)


@pytest.mark.parametrize(("shape", "top", "left"), [((2, 24, 28), 4, 6), ((2, 21, 27), 2, 5)])
def test_an_example_follows_its_definition(tmp_path, shape, top, left):
    images = phantom(0, shape)
    images[1, 10, 10] = 1e-2  # To be clipped.
    path = write_volume(tmp_path / "singlecoil_train/a.h5", images)
    with h5py.File(path) as file:
        measured = file["kspace"][:] * column_mask(shape[2], None)
    zero_filled = abs(centred_inverse_dft(shape[1]) @ measured @ centred_inverse_dft(shape[2]))
    inputs, targets = (x[:, top : top + 16, left : left + 16] for x in (zero_filled, abs(images)))
    mean, std = inputs.mean((1, 2), keepdims=True), inputs.std((1, 2), keepdims=True)

    batch = read_all(mri(tmp_path).splits["train"])
    for found, expected in ((batch["inputs"], inputs), (batch["targets"]["image"], targets)):
        np.testing.assert_allclose(
            found[..., 0], np.clip((expected - mean) / std, -6, 6), atol=1e-4
        )
    assert batch["targets"]["image"].max() == 6
    extras = [batch["targets"][key] for key in ("mean", "std", "max")]
    np.testing.assert_allclose(extras, [mean.ravel(), std.ravel(), [1e-2] * 2], rtol=1e-5)


def test_a_mask_keeps_the_centre_and_a_quarter_on_average():
    masks = np.array([column_mask(368, np.random.default_rng(seed)) for seed in range(400)])
    assert np.flatnonzero(masks.all(0)).tolist() == list(range(170, 199))
    assert masks.any(0).all() and masks.mean() == pytest.approx(0.25, abs=0.004)


@pytest.mark.slow
def test_the_mask_for_evaluation_has_tensorflows_draws():
    offline_tfds()
    import tensorflow as tf

    for width, central in ((368, 29), (372, 29), (322, 25)):
        draws = tf.random.stateless_uniform([width], tf.zeros(2, tf.int64)).numpy()
        expected = draws < (width / 4 - central) / (width - central)
        expected[(width - central + 1) // 2 :][:central] = True
        np.testing.assert_array_equal(column_mask(width, None), expected)


def test_a_training_mask_depends_on_the_examples_seed_alone(tmp_path):
    train = mri(write_fastmri(tmp_path)).splits["train"]
    one, other = (read_all(train, seed)["inputs"] for seed in (1, 2))
    assert (one != other).any((1, 2, 3)).all()
    np.testing.assert_array_equal(
        train.read(np.array([4]), np.array([[1, 4]]))["inputs"][0], one[4]
    )


def test_validation_volumes_are_halved_unless_test_volumes_have_targets(tmp_path):
    def sizes():
        return [len(split) for split in mri(tmp_path).splits.values()]

    for name, slices in {"train/a": 8, "val/b": 1, "val/c": 2, "val/d": 4}.items():
        write_volume(tmp_path / f"knee_singlecoil_{name}.h5", phantom(0, (slices, 24, 28)))
    for name in ("test", "challenge"):
        write_volume(tmp_path / f"knee_singlecoil_{name}/e.h5", phantom(), reconstruction_esc=None)
    assert sizes() == [8, 3, 4]
    write_volume(tmp_path / "knee_singlecoil_test/e.h5", phantom())
    assert sizes() == [8, 7, 3]
    with pytest.raises(bh.InputError, match=r"singlecoil_val has no split with \.h5 files"):
        mri(tmp_path / "knee_singlecoil_val")


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    first = mri(write_fastmri(tmp_path / "a")).fingerprint
    assert mri(write_fastmri(tmp_path / "b")).fingerprint == first
    write_volume(tmp_path / "b/singlecoil_train/b.h5", phantom(1).conj())
    assert mri(tmp_path / "b").fingerprint != first


def test_an_empty_slice_is_all_zeros(tmp_path):
    write_volume(tmp_path / "train/a.h5", phantom() * np.array([0, 1, 1])[:, None, None])
    batch = read_all(mri(tmp_path).splits["train"])
    assert not batch["inputs"][0].any() and not batch["targets"]["image"][0].any()


@pytest.mark.parametrize(
    ("replaced", "message"),
    [
        ({"kspace": None}, "has no array kspace"),
        ({"reconstruction_esc": None}, "has no array reconstruction_esc"),
        ({"kspace": np.ones((3, 4, 24, 28), "c8")}, r"shape \(3, 4, 24, 28\), but single-coil"),
        ({"kspace": np.ones((3, 24, 28))}, "is float64 .* is complex"),
        ({"kspace": np.ones((2, 24, 28), "c8")}, "has 2 slices of kspace and 3 of"),
        ({"kspace": np.ones((3, 24, 15), "c8")}, r"has kspace of \(24, 15\)"),
        ({"kspace": np.full((3, 24, 28), np.nan, "c8")}, "holds NaN"),
        *(({"max": value}, "needs the attribute max") for value in (None, 0, np.nan, "1", [1, 2])),
    ],
)
def test_a_wrong_volume_is_refused_with_its_name(tmp_path, replaced, message):
    path = write_volume(write_fastmri(tmp_path) / "singlecoil_val/c.h5", phantom(), **replaced)
    with pytest.raises(bh.InputError, match=f"{re.escape(str(path))} .*{message}"):
        read_all(mri(tmp_path).splits["valid"])


def test_a_torn_volume_is_refused_at_the_start(tmp_path):
    path = write_fastmri(tmp_path) / "singlecoil_val/c.h5"
    good = path.read_bytes()
    for content in (b"<html>Not found</html>", *(good[:n] for n in range(0, len(good), 997))):
        path.write_bytes(content)
        with pytest.raises(bh.InputError, match=r"cannot read .*c\.h5 as HDF5"):
            mri(tmp_path)


def test_a_missing_library_names_the_extra(tmp_path, monkeypatch):
    write_fastmri(tmp_path)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(bh.InputError, match="install the extra `mri`"):
        mri(tmp_path)


def test_a_compressed_volume_equals_a_plain_one(tmp_path):
    plain = write_volume(tmp_path / "plain/train/a.h5", phantom())
    packed = write_volume(tmp_path / "packed/train/a.h5", phantom(), kspace=None)
    with h5py.File(plain) as source, h5py.File(packed, "r+") as file:
        file.create_dataset("kspace", data=source["kspace"], chunks=(2, 5, 9), compression="gzip")
    assert mri(tmp_path / "packed").fingerprint == mri(tmp_path / "plain").fingerprint


def test_a_named_type_in_place_of_an_array_is_refused(tmp_path):
    write_volume(tmp_path / "train/a.h5", phantom(), kspace=np.dtype("c8"))
    with pytest.raises(bh.InputError, match="has no array kspace"):
        mri(tmp_path)
