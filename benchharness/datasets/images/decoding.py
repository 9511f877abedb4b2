"""Turns image files of any common kind into 8-bit pixels."""

import contextlib
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from benchharness.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

# Naming the formats keeps Pillow from trying others, some of which run outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".tif", ".tiff", ".webp"),
)
UNREAD_SUFFIXES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw")
"""Of photographs in other formats, which would otherwise be skipped like any stray file."""
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


@contextlib.contextmanager
def opened(content: bytes, name: str, upright: bool = False) -> Iterator["Image"]:
    """The image, turned as its EXIF says if `upright`. Failing to decode it inside names it."""
    import PIL.Image
    import PIL.ImageOps

    try:
        image = PIL.Image.open(io.BytesIO(content), formats=_FORMATS)
        if upright:
            PIL.ImageOps.exif_transpose(image, in_place=True)
        yield image
    except PIL.UnidentifiedImageError:
        raise InputError(f"{name} is not an image. Replace or remove it.") from None
    except (OSError, ValueError, SyntaxError, TypeError, PIL.Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {name}: {error}. Replace or remove it.") from None


def in_mode(image: "Image", mode: str) -> "Image":
    """Like `convert`, which clips 16-bit greys where it should scale them."""
    if image.mode.startswith("I"):
        import PIL.Image

        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")  # Straight to RGB, Pillow warns about transparency.
    return image if image.mode == mode else image.convert(mode)


def decode_pixels(content: bytes, shape: tuple[int, ...], name: str) -> np.ndarray:
    """The bytes of an image that must have the `shape` (height, width, channels)."""
    with opened(content, name) as image:
        if len(shape) != 3 or image.size != (shape[1], shape[0]) or shape[2] not in _MODES:
            raise ValueError(f"it is {image.height}x{image.width}, where {shape} is expected")
        return np.asarray(in_mode(image, _MODES[shape[2]])).reshape(shape)
