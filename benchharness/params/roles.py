"""What a tensor does in a model, as far as Flax's naming conventions tell."""

import math
import re

import jax

from benchharness.params.paths import Tree
from benchharness.params.patterns import all_paths

_ATTENTION_INPUTS = ("query", "key", "value")
_ATTENTION_OUTPUT = "out"


def is_kernel(path: str, tensor: jax.Array) -> bool:
    """Whether a layer multiplies its input by this tensor. Attention's biases have rank 2 too."""
    name = path.rpartition("/")[2].lower()
    return tensor.ndim >= 2 and name not in ("bias", "scale", "gain", "cls") and "emb" not in name


def is_convolution(path: str, kernel: jax.Array) -> bool:
    return kernel.ndim >= 3 and _layer(path) not in (*_ATTENTION_INPUTS, _ATTENTION_OUTPUT)


def matrix_shape(path: str, kernel: jax.Array) -> tuple[int, int]:
    """(fan-in, fan-out). Outputs are the last axis, or the last two where they split into heads."""
    has_heads = kernel.ndim == 3 and _layer(path) in _ATTENTION_INPUTS
    split = -2 if has_heads else -1
    return math.prod(kernel.shape[:split]), math.prod(kernel.shape[split:])


def head_kernel(params: Tree) -> str | None:
    """The classifier's kernel: that of the layer named `head`, or else of the last `Dense_N`."""
    paths = all_paths(params)
    named = [path for path in paths if path.endswith("/head/kernel")]
    if named:
        return min(named, key=len)
    # Outside the harness, the tree often still has the name of Flax's collection on top.
    matches = (re.fullmatch(r"(?:/params)?/Dense_(\d+)/kernel", path) for path in paths)
    dense = {int(match[1]): match[0] for match in matches if match}
    return dense[max(dense)] if dense else None


def _layer(path: str) -> str:
    return path.split("/")[-2]
