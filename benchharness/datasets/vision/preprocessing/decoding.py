"""Turns image files of any common kind into 8-bit pixels."""

import contextlib
import io
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image, ImageOps, UnidentifiedImageError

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
PixelRange = tuple[float, float]
"""The values of black and white."""

_SAMPLE_FORMAT, _SIGNED = 339, 2  # A TIFF tag, and one of its values.
_LIGHT = 224
_START, _END = b"\xff\xd8", b"\xff\xd9"
_BASELINE_FRAME, _EXIF = 0xFFC0, 0xFFE1
_TABLES_AND_METADATA = {0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)}
_SEGMENT = struct.Struct(">HHBHHB")  # Marker, length; of a frame also bits, height, width, planes.
_MAX_PIXELS = 2**26
_CHROMA_MARGIN = 4  # A row's colour is interpolated from those just below it.


@contextlib.contextmanager
def opened(
    content: bytes,
    name: str,
    upright: bool = False,
    pixel_range: PixelRange | None = None,
    keep_alpha: bool = False,
) -> Iterator[Image.Image]:
    """The image, rotated by its EXIF if `upright`. Errors in the block become `InputError`."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if _has_16_bit_colour(image):
            _check_is_not_dark(image)
        if upright:
            ImageOps.exif_transpose(image, in_place=True)
        image = _with_8_bits(image, pixel_range)
        yield image if keep_alpha else _opaque(image)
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


def _with_8_bits(image: Image.Image, pixel_range: PixelRange | None) -> Image.Image:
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


def _has_16_bit_colour(image: Image.Image) -> bool:
    """Call it before the image is loaded, which discards the tiles that tell the depth."""
    tiles = getattr(image, "tile", ())
    return image.mode in ("RGB", "RGBA") and any(re.search(";16[BLN]", str(t.args)) for t in tiles)


def _check_is_not_dark(image: Image.Image) -> None:
    """Pillow keeps only the high byte of 16-bit colour, which leaves little of 12 bits or fewer."""
    if np.asarray(image)[..., :3].max() < 16:
        raise ValueError("it has 16-bit colour, but only values below 4096. Save it with 8 bits")


def _opaque(image: Image.Image) -> Image.Image:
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


class BaselineJpeg(NamedTuple):
    """Decoded only as far down as a crop needs. Other files are left to Pillow."""

    content: bytes
    width: int
    height: int
    frame_offset: int
    has_exif: bool

    def top_rows(self, count: int) -> np.ndarray | None:
        """RGB bytes of at least the first `count` rows, equal to Pillow's; None if damaged."""
        # The decoder stops at the height that the frame declares, and only warns about the rest.
        height, at = min(count + _CHROMA_MARGIN, self.height), self.frame_offset + 5
        shortened = self.content[:at] + height.to_bytes(2) + self.content[at + 2 :]
        try:
            return simplejpeg.decode_jpeg(shortened, strict=False)
        except ValueError:
            return None


def baseline_jpeg(content: bytes) -> BaselineJpeg | None:
    """None for other formats, and for a JPEG that is progressive, CMYK, huge or cut short."""
    if not (content.startswith(_START) and content.endswith(_END)):
        return None
    offset, has_exif = len(_START), False
    while offset + _SEGMENT.size <= len(content):
        marker, length, _, height, width, planes = _SEGMENT.unpack_from(content, offset)
        if marker == _BASELINE_FRAME and planes in (1, 3) and 0 < height * width <= _MAX_PIXELS:
            return BaselineJpeg(content, width, height, offset, has_exif)
        if marker not in _TABLES_AND_METADATA:
            break
        offset, has_exif = offset + 2 + length, has_exif or marker == _EXIF
    return None
