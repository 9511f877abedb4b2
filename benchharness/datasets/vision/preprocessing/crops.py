"""Chooses crops of a photograph, and resizes them to a square."""

import functools
import math
from typing import Any

import numpy as np
from PIL import Image

from benchharness.datasets.vision.preprocessing.decoding import in_mode

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""

_ATTEMPTS = 10
_MAX_LOG_ASPECT = math.log(4 / 3)


def random_box(width: int, height: int, min_area: float, rng: np.random.Generator) -> Box | None:
    """Inception's crop: a random share of the area, at an aspect from 3/4 to 4/3, if one fits."""
    for u_area, u_aspect, u_left, u_top in rng.random((_ATTEMPTS, 4)).tolist():
        area = width * height * (min_area + (1 - min_area) * u_area)
        aspect = math.exp((2 * u_aspect - 1) * _MAX_LOG_ASPECT)
        crop_width, crop_height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < crop_width <= width and 0 < crop_height <= height:
            left = int(u_left * (width - crop_width + 1))
            top = int(u_top * (height - crop_height + 1))
            return left, top, left + crop_width, top + crop_height
    return None


def center_box(width: int, height: int, size: int, padding: int) -> Box:
    """The middle square, whose side is size / (size + padding) of the shorter side."""
    side = max(size * min(width, height) // (size + padding), 1)
    left, top = (width - side + 1) // 2, (height - side + 1) // 2
    return left, top, left + side, top + side


def squashed_box(width: int, height: int, size: int, padding: int) -> Box:
    """The region that is left after resizing to size + padding and cropping the middle `size`."""
    start, end = (edge / (size + padding) for edge in (padding // 2, padding // 2 + size))
    return start * width, start * height, end * width, end * height


def resample(image: Image.Image, box: Box, size: int, interpolation: str) -> np.ndarray:
    """The `box` of `image` as an RGB square, antialiased by Pillow as in torchvision and timm."""
    if image.mode != "L":  # Grey is cheaper to convert afterwards.
        image = in_mode(image, "RGB")
    square = image.resize((size, size), Image.Resampling[interpolation.upper()], box)
    return np.asarray(in_mode(square, "RGB"))


def resample_simd(pixels: np.ndarray, size: int, interpolation: str) -> np.ndarray:
    """A faster `resample` of a whole RGB image. The two round differently.

    It saves over a quarter of an image's CPU time. Another resizer would change stored trials.
    """
    simd, (height, width, _) = _simd_resizer(), pixels.shape
    if simd is None:
        return resample(Image.fromarray(pixels), (0, 0, width, height), size, interpolation)
    kernel = simd.FilterType["catmull_rom" if interpolation == "bicubic" else interpolation]
    source = simd.ImageData(width, height, simd.PixelType.U8x3, pixels.tobytes())
    square = simd.ImageData(size, size, simd.PixelType.U8x3)
    simd.Resizer().resize(source, square, simd.ResizeOptions(simd.ResizeAlg.convolution(kernel)))
    return np.frombuffer(square.get_buffer(), np.uint8, size * size * 3).reshape(size, size, 3)


@functools.cache
def _simd_resizer() -> Any:
    try:
        import cykooz_resizer
    except ImportError:  # It has no wheels for some processors.
        return None
    return cykooz_resizer
