"""Turns image files of any common kind into 8-bit pixels."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from benchharness.datasets.vision.preprocessing import pixel_depth
from benchharness.errors import InputError

# Naming the formats keeps Pillow from trying others, some of which run outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".tif", ".tiff", ".webp"),
)
UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw")
"""Photograph formats that we cannot decode. Skipping them gives a warning."""
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


@contextlib.contextmanager
def opened(
    content: bytes,
    name: str,
    upright: bool = False,
    pixel_range: pixel_depth.PixelRange | None = None,
    keep_alpha: bool = False,
) -> Iterator[Image.Image]:
    """The image, rotated by its EXIF if `upright`. Errors in the block become `InputError`."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if pixel_depth.has_16_bit_colour(image):
            pixel_depth.check_is_not_dark(image)
        if upright:
            ImageOps.exif_transpose(image, in_place=True)
        image = pixel_depth.with_8_bits(image, pixel_range)
        yield image if keep_alpha else pixel_depth.opaque(image)
    except UnidentifiedImageError:
        raise InputError(f"{name} is not an image. Replace or remove it.") from None
    except (OSError, ValueError, SyntaxError, TypeError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {name}: {error}. Replace or remove it.") from None


def needs_conversion(content: bytes, name: str) -> bool:
    """Whether `opened` rescales the image's values, or fills in a background."""
    with opened(content, name) as image:
        return image.format is None  # Only an image that comes straight from a file has one.


def in_mode(image: Image.Image, mode: str) -> Image.Image:
    """Like `Image.convert`, but scales 16-bit greys instead of clipping them."""
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")  # Straight to RGB, Pillow warns about transparency.
    return image if image.mode == mode else image.convert(mode)


def decode_pixels(content: bytes, shape: tuple[int, ...], name: str) -> np.ndarray:
    """The bytes of an image that must have the `shape` (height, width, channels)."""
    with opened(content, name, keep_alpha=shape[2:] in ((2,), (4,))) as image:
        if len(shape) != 3 or image.size != (shape[1], shape[0]) or shape[2] not in _MODES:
            raise ValueError(f"it is {image.height}x{image.width}, where {shape} is expected")
        return np.asarray(in_mode(image, _MODES[shape[2]])).reshape(shape)
