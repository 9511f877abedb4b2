import numpy as np
import pytest
from PIL import Image

from benchharness.datasets.vision.preprocessing.randaugment import OPERATIONS, randaugment

PIXELS = np.random.default_rng(0).integers(20, 220, size=(64, 80, 3)).astype(np.uint8)


def apply(name, magnitude, pixels=PIXELS, seed=0):
    image = OPERATIONS[name](Image.fromarray(pixels), magnitude, np.random.default_rng(seed))
    return np.asarray(image, int)


def dot_after(name, magnitude, seed, x=50, y=20):
    pixels = np.zeros((64, 80, 3), np.uint8)
    pixels[y - 1 : y + 2, x - 1 : x + 2] = 255
    rows, columns = np.nonzero(apply(name, magnitude, pixels, seed)[..., 0] == 255)
    return columns.mean() - x, rows.mean() - y


@pytest.mark.parametrize(
    ("name", "magnitude", "formula"),
    [
        ("invert", 5, lambda x: 255 - x),
        ("posterize", 5, lambda x: x // 64 * 64),
        ("posterize", 2, lambda x: 0 * x),
        ("posterize", 30, lambda x: x),
        ("solarize", 5, lambda x: np.where(x < 128, x, 255 - x)),
        ("solarize", 15, lambda x: x),
        ("solarize_add", 5, lambda x: np.where(x < 128, x + 55, x)),
        ("solarize_add", 20, lambda x: np.where(x < 128, np.minimum(x + 220, 255), x)),
        ("brightness", 2, lambda x: 0.46 * x),
        ("auto_contrast", 5, lambda x: (x - 20) * 255 / 199),
        *((name, 5, lambda x: x) for name in ("color", "contrast", "sharpness")),
    ],
)
def test_pixel_operations_follow_their_formulas(name, magnitude, formula):
    np.testing.assert_allclose(apply(name, magnitude), formula(PIXELS.astype(int)), atol=1)


@pytest.mark.parametrize(
    ("name", "magnitude", "shift"),
    [
        ("translate_x", 1.5, (15, 0)),
        ("translate_y", 1.5, (0, 15)),
        ("shear_x", 10, (0.3 * 20, 0)),
        ("shear_y", 10, (0, 0.3 * 50)),
    ],
)
def test_geometric_operations_move_a_point_either_way(name, magnitude, shift):
    moves = np.array([dot_after(name, magnitude, seed) for seed in range(8)])
    np.testing.assert_allclose([moves.max(0), -moves.min(0)], [shift, shift], atol=0.6)


def test_rotation_is_three_degrees_for_each_unit():
    across, down = dot_after("rotate", 10, seed=0, x=60, y=32)
    assert abs(np.degrees(np.arctan2(down, 20.5 + across))) == pytest.approx(30, abs=2)


def test_cutout_greys_one_square_that_the_edges_may_clip():
    black = np.zeros((64, 80, 3), np.uint8)
    areas = [(apply("cutout", 2, black, seed)[..., 0] == 128).sum() for seed in range(20)]
    assert 8 * 8 <= min(areas) < max(areas) == 16 * 16


@pytest.mark.parametrize("magnitude", [0, 5, 28])
def test_all_sixteen_operations_keep_the_shape_at_any_magnitude(magnitude):
    assert [apply(name, magnitude).shape for name in OPERATIONS] == [PIXELS.shape] * 16


def test_the_generator_alone_decides_the_result():
    results = [randaugment(PIXELS, 4, 5, np.random.default_rng(s)).tobytes() for s in (0, 0, 1)]
    assert results[0] == results[1] != results[2]
