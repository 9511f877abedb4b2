"""Search spaces, and the points that a study draws from them."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import qmc

from benchharness.analysis.results.dimension import Dimension
from benchharness.analysis.results.manifest import digest
from benchharness.errors import InputError
from benchharness.formats.documents import load_document
from benchharness.hyperparameters.merging import expand
from benchharness.registry.signature import read_schema
from benchharness.studies.spec.fields import at, read_fields, read_layer, relative_to

Hparams = dict[str, Any]

_DIGITS = 5
"""Drawn values are rounded, so that machines whose `pow` differs agree on them."""


@dataclasses.dataclass(frozen=True)
class Space:
    """Dimensions to draw from, or a list of points. With neither, there is nothing to tune."""

    dimensions: Mapping[str, Dimension] = dataclasses.field(default_factory=dict)
    listed: tuple[Hparams, ...] = ({},)

    @property
    def keys(self) -> set[str]:
        return set(self.dimensions).union(*self.listed)

    def renamed(self, rename: Callable[[str], str]) -> "Space":
        listed = tuple({rename(key): value for key, value in p.items()} for p in self.listed)
        dimensions = {rename(key): dimension for key, dimension in self.dimensions.items()}
        return dataclasses.replace(self, dimensions=dimensions, listed=listed)

    def extremes(self) -> list[Hparams]:
        """A few points that together have both ends of each range and every feasible value."""
        values = {k: d.feasible_points or (d.min, d.max) for k, d in self.dimensions.items()}
        count = max(map(len, values.values()), default=0)
        points = [{k: v[min(i, len(v) - 1)] for k, v in values.items()} for i in range(count)]
        return points or list(self.listed)

    def points(
        self, count: int, seed: int, repeat: int, integer_keys: Collection[str] = ()
    ) -> list[Hparams]:
        """The first `count` points of a Halton sequence, seeded by `seed`, `repeat` and the keys.

        The hparams named in `integer_keys` are rounded to integers.
        """
        if not self.dimensions:
            return list(self.listed[:count])
        keys = sorted(self.dimensions)
        rng = np.random.default_rng(int(digest([seed, repeat, keys]), 16))
        return [
            {
                key: _value(self.dimensions[key], quantile, key in integer_keys)
                for key, quantile in zip(keys, quantiles, strict=True)
            }
            for quantiles in qmc.Halton(len(keys), rng=rng).random(count).tolist()
        ]


def read_space(entry: Any, key: str, base: Path) -> Space | None:
    """None for `default`, which depends on the optimizer."""
    if entry == "default":
        return None
    if isinstance(entry, str):
        with at(f"{key} (not `default`, so a file)"):
            entry = load_document(relative_to(base, entry, key))
    if isinstance(entry, list | tuple) and entry:
        return Space(listed=tuple(read_layer(p, f"{key}[{i}]", base) for i, p in enumerate(entry)))
    if not isinstance(entry, Mapping):
        raise InputError(
            f"{key} must be a mapping of ranges, a list of points, a file or `default`, "
            f"not {entry!r:.100}."
        )
    dimensions = _read_dimensions(expand(entry, key), key, "")
    read_layer(dict.fromkeys(dimensions), key, base)  # Refuses rng_seed.
    return Space(dimensions)


def _read_dimensions(entry: Mapping[str, Any], key: str, prefix: str) -> dict[str, Dimension]:
    dimensions = {}
    for name, value in entry.items():
        place = f"{key}.{prefix}{name}"
        if not isinstance(value, Mapping) or not value:
            raise InputError(
                f"{place} must have min and max, or feasible_points. It is {value!r:.100}."
            )
        if value.keys() & read_schema(Dimension).keys():
            dimensions[prefix + name] = _read_dimension(value, place)
        else:
            dimensions |= _read_dimensions(value, key, f"{prefix}{name}.")
    return dimensions


def _read_dimension(entry: Mapping[str, Any], key: str) -> Dimension:
    dimension = read_fields(Dimension, entry, key)
    low, high = dimension.min, dimension.max
    if dimension.feasible_points and low is None and high is None:
        return dimension
    if dimension.feasible_points or low is None or high is None:
        raise InputError(f"{key} must have either min and max, or one or more feasible_points.")
    if low >= high:
        raise InputError(f"{key}.min ({low}) must be below its max ({high}).")
    if math.isinf(high - low):
        raise InputError(f"{key} has a range too wide to draw from.")
    if dimension.scaling == "log" and low <= 0:
        raise InputError(f"{key}.min must be above 0 for log scaling, not {low}.")
    if dimension.scaling == "one_minus_log" and high >= 1:
        raise InputError(f"{key}.max must be below 1 for one_minus_log scaling, not {high}.")
    return dimension


def _value(dimension: Dimension, quantile: float, is_integer: bool) -> Any:
    low, high = dimension.min, dimension.max
    if low is None or high is None:
        return dimension.feasible_points[int(quantile * len(dimension.feasible_points))]
    if dimension.scaling == "log":
        value = _rounded(low ** (1 - quantile) * high**quantile)
    elif dimension.scaling == "one_minus_log":
        value = round(1 - _rounded((1 - low) ** (1 - quantile) * (1 - high) ** quantile), 15)
    else:  # Every integer is equally likely, the two ends included.
        offset = _rounded(quantile * (high - low + is_integer))
        value = float(f"{low + offset - is_integer / 2:.12g}")
    value = min(max(value, low), high)
    return round(value) if is_integer else value


def _rounded(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")
