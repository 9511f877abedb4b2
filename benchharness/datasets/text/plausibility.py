"""Whether the bytes of a file without a known header can be tokens of the type they are read as."""

import re
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from benchharness.datasets.core.data_files import cached_bytes
from benchharness.errors import InputError

MAX_VOCABULARY = 2**24

_SAMPLE_BYTES = 2**20
_EDGE = 64
"""The tokens at each end of a file among which a header or a footer is looked for."""
_MAGIC = re.compile(rb"[A-Z]{4}|[\w{\" ]{8}")


def check_plausible(path: Path, dtype: np.dtype, is_named: bool) -> None:
    """`is_named` says that `token_dtype` vouches for the width of the tokens."""
    advice = "Set token_dtype to the type that it was saved in, even if that is uint16."
    little_endian = "Save the tokens as little-endian integers, with NumPy's `save`."
    kind = f"token-type-2/{dtype.name}-{is_named}"
    match cached_bytes(kind, [path], lambda: _appearance(path, dtype, is_named)):
        case b"float":
            raise InputError(f"{path} seems to hold floats or big-endian numbers. {little_endian}")
        case b"wide":
            raise InputError(f"{path} seems to hold tokens of 32 or 64 bits. {advice}")
        case b"byte":
            raise InputError(f"{path} seems to hold tokens of 8 bits. {advice}")
        case b"big-endian":
            raise InputError(f"{path} seems to hold big-endian numbers. {little_endian}")
        case b"header" | b"footer" as end:
            raise InputError(
                f"{path} seems to have another tool's {end.decode()}, which would be read as "
                "tokens. Save the tokens alone, with NumPy's `save`."
            )
        case b"uniform":
            doubt = f"{path} is read as uint16, but uses its whole range, as bytes would."
            warnings.warn(f"{doubt} {advice}")


def _appearance(path: Path, dtype: np.dtype, is_named: bool) -> bytes:
    size = path.stat().st_size
    tokens = np.fromfile(path, dtype, _SAMPLE_BYTES // dtype.itemsize)
    if dtype.itemsize > 1 and _are_floats(tokens.tobytes()):
        return b"float"
    if not is_named and (other := _other_type(tokens)):
        return other
    has_magic = dtype.itemsize > 1 and _MAGIC.match(tokens[:8].tobytes())
    if has_magic or _counts_the_rest(tokens, size) or _stands_out(tokens):
        return b"header"
    if _stands_out(np.fromfile(path, dtype, offset=max(size - _SAMPLE_BYTES, 0))[::-1]):
        return b"footer"
    return b"uniform" if not is_named and (tokens >= 0xFF00).mean() > 0.002 else b"tokens"


def _stands_out(tokens: np.ndarray) -> bool:
    """Whether the first tokens lie far outside the others' vocabulary. One may be a start token."""
    if len(tokens) < 16 * _EDGE:
        return False
    edge = np.unique(tokens[:_EDGE]).astype(float)
    return bool((abs(edge) > 2.0 * tokens[_EDGE:].max() + 256).sum() > 1)


def _counts_the_rest(tokens: np.ndarray, size: int) -> bool:
    """Whether an early field is the number of tokens or bytes after a header that could end there.

    One or two tokens make such a field by chance, so a field that narrow must be above them all.
    """
    start, largest = tokens[:_EDGE].tobytes(), int(tokens[_EDGE:].max(initial=0))
    fields = [(at, 4) for at in range(0, 16, 4)] + [(at, 8) for at in range(56)]
    for at, width in fields if size > 1024 else ():
        count, end = int.from_bytes(start[at : at + width], "little"), at + width
        lengths = {end, *(n for n in (8, 12, 16, 24, 32, 64, 128, 256, 512, 1024) if n > end)}
        least = 256 if width > 2 * tokens.itemsize else max(2 * largest, 256)
        if count > least and {size - count, size - count * tokens.itemsize} & lengths:
            return True
    return False


def _are_floats(content: bytes) -> bool:
    """As floats of any type, integers are fractions or huge, and so whole numbers were floats."""
    for kind in map(np.dtype, (np.float16, jnp.bfloat16, np.float32, np.float64)):
        stored = np.frombuffer(content, kind, len(content) // kind.itemsize)
        with np.errstate(invalid="ignore"):
            values = stored.astype(np.float64)
        if len(values) < 8 or not ((values >= 0) & (values < MAX_VOCABULARY)).all():
            continue
        if (values == values.round()).all() and len(np.unique(values)) > 2:
            return True
    return False


def _other_type(tokens: np.ndarray) -> bytes | None:
    """What these uint16 seem to be instead."""
    if tokens.any() and len(tokens) > 16 and not (tokens & 255).any():
        return b"float"
    if _are_halves(tokens):
        return b"wide"
    if _are_pairs_of_bytes(tokens):
        return b"byte"
    return b"big-endian" if _are_big_endian(tokens) else None


def _are_halves(tokens: np.ndarray) -> bool:
    """In wider tokens, every second uint16 is a high half: tiny, or all ones if negative."""
    low, high = tokens[::2], tokens[1::2]
    if len(high) < 3 or not low.any():
        return False
    largest = int(high[high != 0xFFFF].max(initial=0))
    return largest == 0 or (len(high) > 25 and largest < 16 and low.max() > max(16, 5 * largest))


def _are_big_endian(tokens: np.ndarray) -> bool:
    """The size of the vocabulary limits the high half or byte of a token, and not the low one."""
    distinct = np.unique(tokens)
    top_low = int((distinct & 255).max())
    chance = ((top_low + 1) / 256) ** len(distinct)
    is_swapped = chance < 1e-9 and len(np.unique(distinct >> 8)) > max(top_low + 1, 128)
    return is_swapped or _are_halves(tokens[1:].byteswap())


def _are_pairs_of_bytes(tokens: np.ndarray) -> bool:
    """In real uint16, the low byte takes any value, and the high one is distributed otherwise."""
    low, high = tokens & 255, tokens >> 8
    top_low, top_high = int(low.max()), int(high.max())
    num_distinct, alphabet = len(np.unique(tokens)), np.unique(low)
    chance = ((top_low + 1) / 256) ** num_distinct
    if top_high and chance < 1e-4 and abs(top_low - top_high) <= max(1, top_low // 4):
        return True
    has_small_alphabet = num_distinct > 16 and len(alphabet) < 0.8 * min(num_distinct, 200)
    if has_small_alphabet and np.isin(np.unique(high), alphabet).mean() > 0.7 and high.min():
        return True
    if (differ := low != high).sum() < 100:  # Padding has two equal bytes in either case.
        return False
    lows, highs = (np.bincount(b[differ], minlength=256) / differ.sum() for b in (low, high))
    return bool(np.abs(lows - highs).sum() < 0.3 * np.abs(lows - 1 / 256).sum())
