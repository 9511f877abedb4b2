"""Converts 16-bit, signed, floating-point and transparent images to opaque 8-bit ones."""

import re

import numpy as np
from PIL import Image

PixelRange = tuple[float, float]
"""The values of black and white."""

_SAMPLE_FORMAT, _SIGNED = 339, 2  # A TIFF tag, and one of its values.
_LIGHT = 224


def with_8_bits(image: Image.Image, pixel_range: PixelRange | None) -> Image.Image:
    """Raises `ValueError` if the image does not show which values are black and white."""
    is_int8 = image.mode == "L" and getattr(image, "tag_v2", {}).get(_SAMPLE_FORMAT) == (_SIGNED,)
    if not (is_int8 or image.mode.startswith(("I", "F"))):
        return image
    values = np.asarray(image).view(np.int8) if is_int8 else np.asarray(image)
    low, high = values.min().item(), values.max().item()
    if pixel_range is None and low >= 0:
        # Values that fill enough of the usual range need no rescaling.
        least, most = (32, 255) if image.mode == "F" else (4096, 65535)
        if is_int8 or high == 0 or least <= high <= most:
            return image
    if not np.isfinite([low, high]).all():
        raise ValueError("it holds NaN or infinity")
    is_fraction = image.mode == "F" and low >= 0 and 1 / 255 <= high <= 1
    if pixel_range is None and not is_fraction:
        raise ValueError(
            f"its values run from {low:g} to {high:g}, which does not show what is white. Set "
            "pixel_range to the values of black and white, or save it with 8 bits"
        )
    black, white = pixel_range or (0, 1)
    scaled = (values.astype(np.float64) - black) * (255 / (white - black))
    return Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))


def has_16_bit_colour(image: Image.Image) -> bool:
    """Call it before the image is loaded, which discards the tiles that tell the depth."""
    tiles = getattr(image, "tile", ())
    return image.mode in ("RGB", "RGBA") and any(re.search(";16[BLN]", str(t.args)) for t in tiles)


def check_is_not_dark(image: Image.Image) -> None:
    """Pillow keeps only the high byte of 16-bit colour, which leaves little of 12 bits or fewer."""
    if np.asarray(image)[..., :3].max() < 16:
        raise ValueError("it has 16-bit colour, but only values below 4096. Save it with 8 bits")


def opaque(image: Image.Image) -> Image.Image:
    """Composites over white, as viewers do, or over black if the content is nearly white."""
    if not image.has_transparency_data or image.mode.startswith("I"):
        return image
    layer = image.convert("RGBA")
    alpha = np.asarray(layer.getchannel("A"))
    if alpha.min() == 255:
        return image
    is_light = np.asarray(layer.convert("L"))[alpha > 0].min(initial=255) >= _LIGHT
    background = Image.new("RGBA", image.size, "black" if is_light and alpha.any() else "white")
    return Image.alpha_composite(background, layer).convert("RGB")
