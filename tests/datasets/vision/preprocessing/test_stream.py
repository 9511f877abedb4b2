import io

import jax
import numpy as np
import pytest
from PIL import Image

from benchharness.datasets.vision.preprocessing import crops
from benchharness.datasets.vision.preprocessing.crops import center_box, random_box
from benchharness.datasets.vision.preprocessing.partial_jpeg import baseline_jpeg
from benchharness.datasets.vision.preprocessing.stream import (
    ImageOptions,
    ImageStream,
    image_dataset,
)
from benchharness.errors import InputError
from tests.datasets import written_data as data


class Copies:
    def __init__(self, image, count=1, kind="PNG", **options):
        self.content, self.count = data.encode(image, kind, **options), count

    def __len__(self):
        return self.count

    def encoded(self, index):
        return self.content, 0

    def describe(self, index):
        return "the image"


def ruler(width, height):
    """Red is each pixel's column, and green its row."""
    rows, columns = np.indices((height, width), np.uint8)
    return Image.fromarray(np.stack([columns, rows, 0 * rows], axis=-1))


def views(image, count=1, seed=None, **options):
    return data.read_all(ImageStream(Copies(image, count), ImageOptions(**options)), seed)["inputs"]


def test_the_centre_crop_takes_224_of_256_of_the_shorter_side():
    assert center_box(500, 375, 224, 32) == (86, 24, 414, 352)
    np.testing.assert_equal(
        views(ruler(200, 96), image_size=64)[0], np.array(ruler(200, 96))[16:80, 68:132]
    )


def test_without_padding_the_centre_crop_keeps_the_whole_shorter_side():
    view = views(ruler(64, 100), image_size=64, eval_crop_padding=0)[0]
    np.testing.assert_equal(view, np.array(ruler(64, 100))[18:82])


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_resize_crop_equals_squashing_and_then_taking_the_middle(interpolation):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 150, 3), dtype="u1"))
    squashed = image.resize((80, 80), Image.Resampling[interpolation.upper()])
    view = views(image, eval_image_size=48, eval_crop="resize_crop", interpolation=interpolation)
    np.testing.assert_allclose(view[0].astype(int), np.array(squashed)[16:64, 16:64], atol=1)


@pytest.mark.parametrize("min_area", [0.08, 0.6])
def test_training_crops_span_the_stated_areas_aspects_and_places(min_area):
    rng = np.random.default_rng(0)
    boxes = filter(None, (random_box(400, 300, min_area, rng) for _ in range(3000)))
    left, top, right, bottom = np.array(list(boxes)).T
    assert (left.min(), top.min(), right.max(), bottom.max()) == (0, 0, 400, 300)
    areas, aspects = (right - left) * (bottom - top) / 120_000, (right - left) / (bottom - top)
    assert areas.min() == pytest.approx(min_area, abs=0.005)
    assert areas.max() > 0.95
    assert 0.74 < aspects.min() < (0.76 if min_area < 0.5 else 0.84)
    assert aspects.max() == pytest.approx(4 / 3, abs=0.015)


def test_where_no_crop_fits_training_takes_the_centre():
    view = views(ruler(250, 40), seed=0, image_size=8, min_crop_area=0.5)[0]
    np.testing.assert_equal(view, np.array(ruler(250, 40))[16:24, 121:129])


@pytest.mark.parametrize("has_simd", [True, False])
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize("size", [(20, 31), (150, 90)])
def test_quick_resampling_is_pillows_to_within_rounding(monkeypatch, has_simd, interpolation, size):
    if not has_simd:
        monkeypatch.setattr(crops, "_simd_resizer", lambda: None)
    image = Image.fromarray(np.random.default_rng(0).integers(64, 192, (*size, 3), dtype="u1"))
    expected = np.asarray(image.resize((48, 48), Image.Resampling[interpolation.upper()]), int)
    actual = crops.resample_simd(np.asarray(image), 48, interpolation)
    np.testing.assert_allclose(actual, expected, atol=2)


@pytest.mark.parametrize(
    "saved",
    [{"subsampling": 0}, {"subsampling": 2}, {"restart_marker_rows": 1}, {"progressive": True}],
)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.sampled("RGB-saved1", "L-saved2", "CMYK-saved0", "RGB-saved3")
def test_skipping_a_jpegs_lower_rows_changes_no_pixel(saved, mode):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(70, 50, 3), dtype="u1"))
    jpeg = Copies(noise.convert(mode), 60, "JPEG", comment=b"\xff\xc0 is no frame here", **saved)
    assert (baseline_jpeg(jpeg.content) is None) == ("progressive" in saved or mode == "CMYK")
    actual = data.read_all(ImageStream(jpeg, ImageOptions(image_size=32)), seed=0)["inputs"]
    np.testing.assert_equal(
        actual, views(Image.open(io.BytesIO(jpeg.content)).convert("RGB"), 60, 0, image_size=32)
    )


def test_a_jpeg_that_is_cut_short_is_refused_in_training_too():
    jpeg = Copies(data.photograph(0), kind="JPEG")
    jpeg.content = jpeg.content[:-100]
    with pytest.raises(InputError, match="the image"):
        data.read_all(ImageStream(jpeg, ImageOptions(image_size=8)), seed=0)


def test_training_turns_a_photograph_upright_if_asked():
    exif = Image.Exif()
    exif[0x0112] = 3  # Upside down.
    jpeg, options = Copies(ruler(99, 99), kind="JPEG", exif=exif), ImageOptions(image_size=8)
    for upright in (False, True):
        green = data.read_all(ImageStream(jpeg, options, upright), seed=0)["inputs"][0, :, 0, 1]
        assert (green[0] > green[-1]) == upright


def test_a_damaged_jpeg_header_gives_an_image_or_an_error_that_names_it():
    rng, jpeg = np.random.default_rng(0), Copies(data.photograph(0), kind="JPEG")
    good, refused = jpeg.content, 0
    for position in range(200):
        jpeg.content = good[:position] + rng.bytes(1) + good[position + 1 :]
        try:
            data.read_all(ImageStream(jpeg, ImageOptions(image_size=8)), seed=0)
        except InputError as error:
            refused += 1
            assert "the image" in str(error)
    assert refused > 10


@pytest.mark.parametrize("size", [(1, 1), (1, 200), (200, 2)])
def test_tiny_and_thin_images_are_cropped_too(size):
    for seed in (None, 0):
        assert (views(Image.new("L", size, 7), 20, seed, image_size=8) == 7).all()


@pytest.mark.parametrize("probability", [0, 0.5, 1])
@pytest.mark.sampled("0.5")
def test_training_views_are_mirrored_with_the_stated_probability(probability):
    options = ImageOptions(image_size=4, flip_probability=probability)
    stream = ImageStream(Copies(ruler(60, 60), 400), options)
    augment = image_dataset({"train": stream}, 2, options).augment
    red = jax.jit(augment)(data.read_all(stream, seed=0), jax.random.key(0))["inputs"][:, 0, :, 0]
    assert (red[:, 0] > red[:, -1]).mean() == pytest.approx(probability, abs=0.07)


def test_a_view_depends_on_its_own_seed_alone():
    options = ImageOptions(image_size=64, randaug_num_layers=2, randaug_magnitude=3)
    stream = ImageStream(Copies(data.photograph(0), 8), options)
    batch = data.read_all(stream, seed=3)["inputs"]
    alone = stream.read(np.array([5]), np.array([[3, 5]]))["inputs"]
    np.testing.assert_equal(alone[0], batch[5])
    assert len({view.tobytes() for view in batch}) == 8


def test_pixels_are_normalized_for_each_channel():
    options = ImageOptions(image_size=2)
    stream = ImageStream(Copies(Image.new("RGB", (9, 9), (255, 0, 51))), options)
    inputs = image_dataset({"valid": stream}, 2, options).prepare(data.read_all(stream))["inputs"]
    expected = [(1 - 0.485) / 0.229, -0.456 / 0.224, (0.2 - 0.406) / 0.225]
    np.testing.assert_allclose(inputs[0, 0, 0], expected, rtol=1e-5)
