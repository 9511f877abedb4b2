import numpy as np
import pytest
from PIL import Image

from benchharness.errors import InputError
from tests.datasets.written_data import encode, load, read_all, write

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
WHOLE = {"image_size": 16, "eval_crop": "resize_crop", "eval_crop_padding": 0}


def as_read(root, content, seed=None, **hparams):
    for name in "ab":
        write(root / "val" / name / "0.png", content)
    return read_all(load("image_folder", root, **WHOLE, **hparams).splits["valid"], seed)["inputs"][
        0
    ]


def tiff(values, **options):
    return encode(Image.fromarray(values), "TIFF", **options)


@pytest.mark.parametrize("values", [np.float32(RAMP / 255), np.float32(RAMP), np.int32(RAMP) * 257])
def test_values_in_a_usual_range_give_the_picture(tmp_path, values):
    np.testing.assert_equal(as_read(tmp_path, tiff(values))[..., 0], RAMP)
    assert as_read(tmp_path, tiff(values), seed=0).max() > 64


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        ("i4", 0, 255),
        ("u2", 0, 4095),
        ("i4", -1000, 3000),
        ("i4", 0, 2**30),
        ("f4", -1, 1),
        ("f4", 0, 5000),
        ("f4", 0, 1e-4),
    ],
)
def test_any_other_range_must_be_named(tmp_path, dtype, black, white):
    content = tiff((black + RAMP * ((white - black) / 255)).astype(dtype))
    with pytest.raises(InputError, match=r"a/0\.png: its values run from .* pixel_range"):
        as_read(tmp_path, content)
    np.testing.assert_equal(as_read(tmp_path, content, pixel_range=(black, white))[..., 0], RAMP)


def test_nan_is_refused(tmp_path):
    with pytest.raises(InputError, match="NaN"):
        as_read(tmp_path, tiff(np.full((16, 16), np.nan, "f4")), pixel_range=(0, 1))


@pytest.mark.parametrize("ink", [0, 255])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_drawing_on_a_transparent_background_stays_visible(tmp_path, mode, ink):
    if mode == "P":
        image = Image.fromarray(RAMP)
        image.putpalette([ink] * 768)
        content = encode(image, "PNG", transparency=RAMP.tobytes())
    else:
        content = encode(
            Image.fromarray(np.dstack([np.full_like(RAMP, ink), RAMP])).convert(mode), "PNG"
        )
    np.testing.assert_equal(as_read(tmp_path, content)[..., 0], RAMP if ink else 255 - RAMP)
