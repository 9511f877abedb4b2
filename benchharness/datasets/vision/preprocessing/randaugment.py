"""RandAugment (Cubuk et al. 2020), with the sixteen operations of its EfficientNet version."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

Operation = Callable[[Image.Image, float, np.random.Generator], Image.Image]
"""Takes an RGB image, a magnitude (usually 0 to 10) and a random generator."""

_GREY = (128, 128, 128)


def randaugment(
    pixels: np.ndarray, num_layers: int, magnitude: float, rng: np.random.Generator
) -> np.ndarray:
    """Applies `num_layers` operations, each drawn uniformly, to RGB bytes."""
    if not num_layers:
        return pixels

    image, choices = Image.fromarray(pixels), list(OPERATIONS.values())
    for _ in range(num_layers):
        image = choices[rng.integers(len(choices))](image, magnitude, rng)
    return np.asarray(image)


def _enhancement(kind: Callable) -> Operation:
    return lambda image, m, rng: kind(image).enhance(0.1 + 0.18 * m)


def _with_random_sign(amount: float, rng: np.random.Generator) -> float:
    return amount if rng.random() < 0.5 else -amount


def _affine(entry: int, per_magnitude: float) -> Operation:
    """Sets one entry of the affine map (a, b, c, d, e, f), which reads (ax+by+c, dx+ey+f)."""

    def transform(image: Image.Image, magnitude: float, rng: np.random.Generator) -> Image.Image:
        matrix = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]
        matrix[entry] = _with_random_sign(per_magnitude * magnitude, rng)
        return image.transform(image.size, Image.Transform.AFFINE, matrix, fillcolor=_GREY)

    return transform


def _posterize(image: Image.Image, magnitude: float, rng: np.random.Generator) -> Image.Image:
    # Not `ImageOps.posterize`, which refuses to drop all eight bits.
    dropped = max(8 - int(0.4 * magnitude), 0)
    return image.point([v >> dropped << dropped for v in range(256)] * 3)


def _solarize_add(image: Image.Image, magnitude: float, rng: np.random.Generator) -> Image.Image:
    added = int(11 * magnitude)
    return image.point([min(v + added, 255) if v < 128 else v for v in range(256)] * 3)


def _cutout(image: Image.Image, magnitude: float, rng: np.random.Generator) -> Image.Image:
    x, y = rng.integers(image.size).tolist()
    half = int(4 * magnitude)
    result = image.copy()
    result.paste(_GREY, (x - half, y - half, x + half, y + half))
    return result


OPERATIONS: dict[str, Operation] = {
    "auto_contrast": lambda image, m, rng: ImageOps.autocontrast(image),
    "equalize": lambda image, m, rng: ImageOps.equalize(image),
    "invert": lambda image, m, rng: ImageOps.invert(image),
    "rotate": lambda image, m, rng: image.rotate(_with_random_sign(3 * m, rng), fillcolor=_GREY),
    "shear_x": _affine(1, 0.03),
    "shear_y": _affine(3, 0.03),
    "translate_x": _affine(2, 10),
    "translate_y": _affine(5, 10),
    "posterize": _posterize,
    "solarize": lambda image, m, rng: ImageOps.solarize(image, int(25.6 * m)),
    "solarize_add": _solarize_add,
    "cutout": _cutout,
    "color": _enhancement(ImageEnhance.Color),
    "contrast": _enhancement(ImageEnhance.Contrast),
    "brightness": _enhancement(ImageEnhance.Brightness),
    "sharpness": _enhancement(ImageEnhance.Sharpness),
}
"""Seeded runs depend on this order."""
