"""Search spaces, and the points that a study draws from them."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy.stats import qmc

from benchharness.errors import InputError, suggestion
from benchharness.formats.documents import load_document
from benchharness.hyperparameters.merging import expand, flatten
from benchharness.hyperparameters.values import convert
from benchharness.plan.dimension import Dimension, is_rate
from benchharness.plan.fields import at, read_fields, read_layer, relative_to
from benchharness.plan.manifest import digest

Hparams = dict[str, Any]
RATE = "lr_hparams.base_lr"

_DIGITS = 5
"""Drawn values are rounded, so that machines whose `pow` differs agree on them."""
MAX_SKIPS = 20_000
"""The most draws in search of an untried point. Rounding may mean that one is never drawn."""
_USUAL_STEPS = 240
"""The starts of `auto` suit runs of this length, and longer ones."""
_PRESETS = ("auto", "default")
_RANGE_KEYS = ("min", "max", "scaling", "feasible_points", "widen")


@dataclasses.dataclass(frozen=True)
class Space:
    """Dimensions to draw from, or a list of points. With neither, there is nothing to tune."""

    dimensions: Mapping[str, Dimension] = dataclasses.field(default_factory=dict)
    listed: tuple[Hparams, ...] = ({},)
    starts: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """For some ranges, a value that is usually good. An adaptive search begins near it."""

    @property
    def keys(self) -> set[str]:
        return set(self.dimensions).union(*self.listed)

    @property
    def rate(self) -> str | None:
        """The range that is the learning rate."""
        return RATE if RATE in self.dimensions else next(filter(is_rate, self.dimensions), None)

    def renamed(self, rename: Callable[[str], str]) -> "Space":
        listed = tuple({rename(key): value for key, value in p.items()} for p in self.listed)
        dimensions = {rename(key): dimension for key, dimension in self.dimensions.items()}
        return dataclasses.replace(self, dimensions=dimensions, listed=listed)

    def for_run(self, num_steps: int) -> "Space":
        """A short run does better with shorter moving averages, so those start lower."""
        factor = math.sqrt(max(_USUAL_STEPS / max(num_steps, 1), 1))
        lowered = {
            key: max(round(1 - (1 - start) * factor, 6), own.min or 0, min(start, 0.5))
            for key, start in self.starts.items()
            if factor > 1 and (own := self.dimensions[key]).scaling == "one_minus_log"
        }
        return dataclasses.replace(self, starts={**self.starts, **lowered})

    def extremes(self) -> list[Hparams]:
        """A few points that together have both ends of each range and every feasible value."""
        values = {
            key: d.feasible_points or (as_hparam(d, d.min), as_hparam(d, d.max))
            for key, d in self.dimensions.items()
        }
        count = max(map(len, values.values()), default=0)
        points = [{k: v[min(i, len(v) - 1)] for k, v in values.items()} for i in range(count)]
        return points or list(self.listed)

    def size(self, integer_keys: Collection[str] = ()) -> float:
        """How many different points the dimensions have. Infinity unless all are discrete."""
        size = 1.0
        for key, dimension in self.dimensions.items():
            if dimension.min is None or dimension.max is None:
                size *= len(set(map(digest, dimension.feasible_points)))
            elif key in integer_keys and not dimension.is_percent:
                size *= round(dimension.max) - round(dimension.min) + 1
            else:
                return math.inf
        return size

    def points(
        self, count: int, seed: int, repeat: int, integer_keys: Collection[str] = ()
    ) -> list[Hparams]:
        """The first `count` points of `sequence`."""
        return list(itertools.islice(self.sequence(seed, repeat, integer_keys), count))

    def sequence(
        self, seed: int, repeat: int, integer_keys: Collection[str] = ()
    ) -> Iterator[Hparams]:
        """A Halton sequence, seeded by `seed`, `repeat` and the keys; or else the listed points.

        The hparams named in `integer_keys` are rounded to integers. In a wholly discrete space, no
        point repeats while another is untried.
        """
        if not self.dimensions:
            yield from self.listed
            return
        keys, size, seen = sorted(self.dimensions), self.size(integer_keys), set()
        rng = np.random.default_rng(int(digest([seed, repeat, keys]), 16))
        halton, skipped = qmc.Halton(len(keys), rng=rng), 0
        while True:
            for quantiles in halton.random(64).tolist():
                point = {
                    key: value_at(self.dimensions[key], quantile, key in integer_keys)
                    for key, quantile in zip(keys, quantiles, strict=True)
                }
                if math.isfinite(size):
                    skipped += 1
                    if digest(point) in seen and skipped < MAX_SKIPS:
                        continue
                    seen.add(digest(point))
                    if len(seen) >= size or skipped == MAX_SKIPS:
                        seen.clear()
                    skipped = 0
                yield point


@dataclasses.dataclass(frozen=True)
class Auto:
    """`auto`, which depends on the optimizer and the model, with the user's changes."""

    name: str = "auto"
    """As written: `default` means the same."""
    added: Mapping[str, Dimension] = dataclasses.field(default_factory=dict)
    dropped: frozenset[str] = frozenset()


def read_space(entry: Any, key: str, base: Path) -> Space | Auto:
    if entry in _PRESETS:
        return Auto(entry)
    if entry == "none":
        return Space()
    if not isinstance(entry, str):
        return _read_written_space(entry, key, base)
    with at(f"{key} (not `auto` or `none`, so a file)"):
        document = load_document(file := relative_to(base, entry, key))
    with at(str(file)):
        return _read_written_space(document, key, base)


def _read_written_space(entry: Any, key: str, base: Path) -> Space | Auto:
    if isinstance(entry, list | tuple) and entry:
        points = (read_layer(point, f"{key}[{i}]", base) for i, point in enumerate(entry))
        return Space(listed=tuple({_dotted(k): v for k, v in p.items()} for p in points))
    if not isinstance(entry, Mapping):
        raise InputError(
            f"{key} must be a mapping of ranges, a list of points, a file, `auto` or `none`, "
            f"not {entry!r:.100}."
        )
    entry = expand(entry, key)
    extends = "extends" in entry
    preset = (
        convert(entry.pop("extends"), Literal["auto", "default"], f"{key}.extends")
        if extends
        else ""
    )
    changes = _read_dimensions(entry, key, "", may_drop=extends)
    read_layer(dict.fromkeys(changes), key, base)  # Refuses rng_seed.
    dimensions = {name: dimension for name, dimension in changes.items() if dimension}
    dropped = frozenset(changes.keys() - dimensions.keys())
    return Auto(preset, dimensions, dropped) if extends else Space(dimensions)


def _dotted(key: str) -> str:
    """`betas[0]` and `betas.0` are the same entry of a list."""
    return re.sub(r"\[(\d+)\](?=$|[.[])", r".\1", key) if "/" not in key else key


def _read_dimensions(
    entry: Mapping[str, Any], key: str, prefix: str, may_drop: bool
) -> dict[str, Dimension | None]:
    dimensions: dict[str, Dimension | None] = {}
    for name, value in entry.items():
        place = f"{key}.{prefix}{name}"
        if value is None and may_drop:
            dimensions[_dotted(prefix + name)] = None
        elif not isinstance(value, Mapping) or not value:
            raise InputError(
                f"{place} must have min and max, or feasible_points. It is {value!r:.100}."
                f"{_hint(value)}"
            )
        elif any(not isinstance(value.get(known, {}), Mapping) for known in _RANGE_KEYS):
            dimensions[_dotted(prefix + name)] = read_dimension(value, place)
        else:
            dimensions |= _read_dimensions(value, key, f"{prefix}{name}.", may_drop)
    return dimensions


def _hint(value: Any) -> str:
    """What a user may have meant by this in place of a range."""
    if value in _PRESETS:
        return f" To start from that space, write `extends: {value}` at the top of search_space."
    if value is None:
        return " Only a space with `extends` has keys to drop."
    return "" if isinstance(value, Mapping) else " A fixed value goes under hparam_overrides."


def read_dimension(entry: Mapping[str, Any], key: str) -> Dimension:
    if unknown := sorted(entry.keys() - _RANGE_KEYS):
        hint = suggestion(unknown[0], _RANGE_KEYS) or f" The keys are {', '.join(_RANGE_KEYS)}."
        raise InputError(f"{key}.{unknown[0]} is not a known key.{hint}")
    ends = {end: str(entry.get(end)).strip() for end in ("min", "max")}
    percents = {end: text[:-1] for end, text in ends.items() if text.endswith("%")}
    if len(percents) == 1:
        raise InputError(f"{key} must have both min and max in percent, or neither.")
    dimension = read_fields(Dimension, {**entry, **percents, "is_percent": bool(percents)}, key)
    low, high = dimension.min, dimension.max
    if dimension.feasible_points and low is None and high is None:
        if dimension.widen:
            raise InputError(f"{key}.widen needs a range, with min and max.")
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


def value_at(dimension: Dimension, quantile: float, is_integer: bool) -> Any:
    """The hparam's value at a quantile from 0 to 1."""
    low, high, count = dimension.min, dimension.max, len(dimension.feasible_points)
    if low is None or high is None:
        return dimension.feasible_points[min(int(quantile * count), count - 1)]
    is_integer &= not dimension.is_percent
    if dimension.scaling == "log":
        value = _rounded(low ** (1 - quantile) * high**quantile)
    elif dimension.scaling == "one_minus_log":
        value = round(1 - _rounded((1 - low) ** (1 - quantile) * (1 - high) ** quantile), 15)
    else:  # Every integer is equally likely, the two ends included.
        offset = _rounded(quantile * (high - low + is_integer))
        value = float(f"{low + offset - is_integer / 2:.12g}")
    value = min(max(value, low), high)
    return round(value) if is_integer else as_hparam(dimension, value)


def as_hparam(dimension: Dimension, number: Any) -> Any:
    return f"{round(number, 2):g}%" if dimension.is_percent else number


def _rounded(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")


def is_integer(key: str, built: Hparams) -> bool:
    return type(value_of(key, built)) is int


def points_into_list(key: str) -> bool:
    return bool(split_at_entry(key)[1])


def entries_of(lists: Collection[str], keys: Collection[str]) -> set[str]:
    prefixes = tuple(f"{name}." for name in lists)
    return {key for key in keys if key.startswith(prefixes) and points_into_list(key)}


def split_at_entry(key: str) -> tuple[str, list[str]]:
    """`opt_hparams.betas.0` is the list `opt_hparams.betas`, and the path `["0"]` into it."""
    parts = key.split(".")
    first = next((i for i, part in enumerate(parts) if i and part.isdecimal()), len(parts))
    return ".".join(parts[:first]), parts[first:]


def value_of(key: str, built: Hparams) -> Any:
    """That of an hparam, or of a list's entry, in the built hparams. None if there is none."""
    flat = flatten(built)
    name, path = (key, []) if key in flat else split_at_entry(key)
    value = flat.get(name)
    for part in path:
        if isinstance(value, tuple | list):
            value = {str(index): entry for index, entry in enumerate(value)}
        value = value.get(part) if isinstance(value, dict) else None
    return value


def with_entry(whole: Any, path: list[str], value: Any, key: str) -> Any:
    """`whole` with `value` at `path`. `key` is the search space's name for that place."""
    if not path:
        # An entry of `lr_multipliers` is a pattern with its factor, and a number means the factor.
        is_rule = isinstance(whole, tuple | list) and len(whole) == 2 and isinstance(whole[0], str)
        if type(whole) is float and type(value) is int:  # PyTorch refuses betas of (0, 0.999).
            return float(value)
        return [whole[0], value] if is_rule and isinstance(value, int | float) else value
    part, *rest = path
    if isinstance(whole, dict):
        return whole | {part: with_entry(whole.get(part), rest, value, key)}
    if not (isinstance(whole, tuple | list) and part.isdecimal() and int(part) < len(whole)):
        raise InputError(
            f"search_space has {key}, but {whole!r:.100} has no entry {part}. Entries count from "
            "0, and the list itself goes under hparam_overrides."
        )
    index = int(part)
    return [*whole[:index], with_entry(whole[index], rest, value, key), *whole[index + 1 :]]


def joined(fixed: Hparams, point: Hparams, integers: Collection[str]) -> Hparams:
    """The nested hparams at a point, where no component has defaults to add."""
    given = dict(fixed)
    for key, value in point.items():
        name, path = split_at_entry(key)
        if isinstance(given.get(name), tuple | list) and path:
            given[name] = with_entry(given[name], path, value, key)
        else:
            given[key] = value
    given |= {k: round(v) for k, v in given.items() if k in integers and isinstance(v, float)}
    parents = {key.rpartition(".")[0] for key in given}
    return expand({k: v for k, v in given.items() if v is not None or k not in parents}, "hparams")
