import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from benchharness.errors import InputError
from tests.datasets import written_data as data

WHOLE = {"image_size": 16, "eval_crop": "resize_crop", "eval_crop_padding": 0}


def write_tree(root, classes=("cat", "dog"), count=10):
    for label, name in enumerate(classes):
        for n in range(count):
            content = data.encode(Image.new("RGB", (20, 20), (label, n, 0)), "PNG")
            data.write(root / name / f"{n}.png", content)
    return root


def first_image(root, content, name="a.jpg"):
    data.write(write_tree(root / "val", count=1) / "ant" / name, content)
    return data.read_all(data.load("image_folder", root, **WHOLE).splits["valid"])["inputs"][0]


def test_one_tree_is_divided_and_labelled_by_sorted_name(tmp_path):
    dataset = data.load("image_folder", write_tree(tmp_path, ("ant", "bee", "cat")), **WHOLE)
    assert (dataset.spec.train_size, dataset.spec.valid_size, dataset.spec.test_size) == (24, 3, 3)
    seen = set()
    for split in dataset.splits.values():
        batch = data.read_all(split)
        np.testing.assert_equal(batch["inputs"][:, 0, 0, 0], batch["targets"])
        seen |= {image.tobytes() for image in batch["inputs"]}
    assert len(seen) == 30


def test_labels_come_from_train_even_where_val_lacks_a_class(tmp_path):
    write_tree(tmp_path / "Train", ("cat", "dog"))
    write_tree(tmp_path / "validation", ("dog",), count=2)
    valid = data.load("image_folder", tmp_path, **WHOLE).splits["valid"]
    assert data.read_all(valid)["targets"].tolist() == [1, 1]
    write_tree(tmp_path / "validation", ("cats",))
    with pytest.raises(InputError, match=r"cats is not one of the classes in .*Did you mean cat"):
        data.load("image_folder", tmp_path)


def test_a_class_may_be_called_train(tmp_path):
    assert data.load("image_folder", write_tree(tmp_path, ("bus", "train"))).spec.num_outputs == 2


def test_clutter_moves_and_decomposed_accents_change_nothing(tmp_path):
    clean = data.load("image_folder", write_tree(tmp_path / "a", ("caf", "café", "cafz")))
    root = write_tree(tmp_path / "b", ("caf", unicodedata.normalize("NFD", "café"), "cafz"))
    for clutter in (
        "caf/._0.png",
        "caf/Thumbs.db",
        "__MACOSX/caf/0.png",
        ".git/x.png",
        "docs/a.txt",
    ):
        data.write(root / clutter, b"no image")
    (root / "caf" / "loop").symlink_to(root / "caf")
    cluttered = data.load("image_folder", root)
    assert (cluttered.spec, cluttered.fingerprint) == (clean.spec, clean.fingerprint)


def test_the_fingerprint_notices_a_replaced_or_relabelled_image(tmp_path):
    root = write_tree(tmp_path, count=30)
    prints = {data.load("image_folder", root).fingerprint}
    data.write(root / "cat" / "1.png", data.encode(data.photograph(0), "PNG"))
    prints.add(data.load("image_folder", root).fingerprint)
    shutil.move(root / "cat" / "2.png", root / "dog" / "moved.png")
    assert len(prints | {data.load("image_folder", root).fingerprint}) == 3


def rotated_by_exif(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return data.encode(image.transpose(Image.Transpose.ROTATE_90), exif=exif, quality=95)


@pytest.mark.parametrize(
    "save",
    [
        lambda image: data.encode(image, quality=95, progressive=True),
        lambda image: data.encode(image.convert("CMYK"), quality=95),
        lambda image: data.encode(image.convert("RGBA"), "PNG"),
        lambda image: data.encode(image.quantize(), "PNG", transparency=bytes([255] * 255 + [9])),
        lambda image: data.encode(image, "WEBP", lossless=True),
        lambda image: data.encode(image, "TIFF"),
        rotated_by_exif,
    ],
)
@pytest.mark.filterwarnings("error")
def test_any_way_of_saving_gives_the_same_colours_whatever_the_suffix(tmp_path, save):
    image = data.photograph(0)
    expected = np.asarray(image.resize((16, 16)), float)
    assert np.abs(first_image(tmp_path, save(image), "A.JPEG") - expected).mean() < 3


@pytest.mark.parametrize("pixels", [np.full((9, 9), 100, "u1"), np.full((9, 9), 100 * 257, "u2")])
def test_greys_of_8_and_16_bits_fill_three_channels(tmp_path, pixels):
    assert (first_image(tmp_path, data.encode(Image.fromarray(pixels), "PNG")) == 100).all()


@pytest.mark.parametrize("content", [b"", b"<html>", data.encode(data.photograph(0))[:-200]])
def test_an_unreadable_image_is_named(tmp_path, content):
    with pytest.raises(InputError, match=r"ant/broken\.jpg"):
        first_image(tmp_path, content, "broken.jpg")


def test_a_folder_at_the_wrong_level_is_explained(tmp_path):
    write_tree(tmp_path / "pets")
    with pytest.raises(InputError, match="only the class pets"):
        data.load("image_folder", tmp_path)
    with pytest.raises(InputError, match="no images in class folders"):
        data.load("image_folder", tmp_path / "pets" / "cat")


def test_photographs_in_a_format_that_is_not_read_are_counted(tmp_path):
    for name in ("a.HEIC", "b.avif"):
        data.write(write_tree(tmp_path) / "eel" / name, b"a photograph")
    with pytest.warns(UserWarning, match=r"2 photographs such as .*eel/a\.HEIC are left out"):
        assert data.load("image_folder", tmp_path).spec.num_outputs == 2
