"""Rescales initial parameters to the sizes that muP derives from the base model's."""

import collections
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from benchharness.mup.ratios import Ratios


class Drawn(NamedTuple):
    """An initialized tensor: the shape of one layer, and the root mean square of its entries."""

    layer_shape: tuple[int, ...]
    rms: float


def initial_factors(
    ratios: Mapping[str, Ratios], own: Mapping[str, Drawn], base: Mapping[str, Drawn]
) -> dict[str, float]:
    """Measured, since a model or an initializer may already scale with the width in any way."""
    return {
        path: ratios[path].initial_std * base[path].rms / own[path].rms
        for path in ratios
        if own[path].rms and base[path].rms
    }


def depth_factors(narrow: Mapping[str, Drawn], base: Mapping[str, Drawn]) -> dict[str, float]:
    """Undoes an initialization that depends on the depth, which the two models alone differ in."""
    own, wanted = _by_kind(narrow), _by_kind(base)
    kinds = {path: _kind(path, tensor) for path, tensor in narrow.items()}
    return {p: wanted[k] / own[k] for p, k in kinds.items() if own[k] and wanted.get(k)}


def _kind(path: str, tensor: Drawn) -> tuple[str, tuple[int, ...]]:
    return re.sub(r"\d+", "", path), tensor.layer_shape


def _by_kind(tensors: Mapping[str, Drawn]) -> dict[tuple[str, tuple[int, ...]], float]:
    squares = collections.defaultdict(list)
    for path, tensor in tensors.items():
        squares[_kind(path, tensor)].append(tensor.rms**2)
    return {kind: math.sqrt(sum(values) / len(values)) for kind, values in squares.items()}
