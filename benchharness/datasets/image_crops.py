"""Which part of a photograph the model sees, and its resampling to a square."""

import math
from typing import TYPE_CHECKING

import numpy as np

from benchharness.datasets.image_decoding import in_mode

if TYPE_CHECKING:
    from PIL.Image import Image

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""

_ATTEMPTS = 10
_MAX_LOG_ASPECT = math.log(4 / 3)


def random_box(width: int, height: int, min_area: float, rng: np.random.Generator) -> Box | None:
    """Inception's crop: a random share of the area, at an aspect from 3/4 to 4/3, if one fits."""
    for u_area, u_aspect, u_left, u_top in rng.random((_ATTEMPTS, 4)).tolist():
        area = width * height * (min_area + (1 - min_area) * u_area)
        aspect = math.exp((2 * u_aspect - 1) * _MAX_LOG_ASPECT)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(u_left * (width - across + 1)), int(u_top * (height - down + 1))
            return left, top, left + across, top + down
    return None


def center_box(width: int, height: int, size: int, padding: int) -> Box:
    """The middle square, whose side is size / (size + padding) of the shorter side."""
    side = max(size * min(width, height) // (size + padding), 1)
    left, top = (width - side + 1) // 2, (height - side + 1) // 2
    return left, top, left + side, top + side


def squashed_box(width: int, height: int, size: int, padding: int) -> Box:
    """What is left after squashing to a square of size + padding, and taking the middle `size`."""
    start, end = (edge / (size + padding) for edge in (padding // 2, padding // 2 + size))
    return start * width, start * height, end * width, end * height


def resample(image: "Image", box: Box, size: int, interpolation: str) -> "Image":
    """The `box` of `image` as an RGB square, with antialiasing."""
    from PIL.Image import Resampling

    if image.mode != "L":  # Grey is cheaper to convert afterwards.
        image = in_mode(image, "RGB")
    return in_mode(image.resize((size, size), Resampling[interpolation.upper()], box), "RGB")
