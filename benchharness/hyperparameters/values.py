"""Converts what users wrote to the types that a signature declares, and back to JSON's types."""

import collections.abc
import contextlib
import dataclasses
import enum
import functools
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from benchharness.errors import InputError, suggestion
from benchharness.formats.locations import PathOrBucket, bucket_path, is_in_bucket, refuse_url
from benchharness.hyperparameters.bounds import Check
from benchharness.hyperparameters.durations import is_duration
from benchharness.registry.signature import REQUIRED, Schema, read_schema

T = TypeVar("T")

_NUMBER = re.compile(r"\s*[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?\s*")
_SEQUENCES = (tuple, list, collections.abc.Sequence)
_MAPPINGS = (dict, collections.abc.Mapping)


class _WrongKind(InputError):
    """The value has the wrong type altogether, so another member of a union may accept it."""

    def __init__(self, key: str, expected: str, value: Any, hint: str = "") -> None:
        super().__init__(f"{key} must be {expected}, not {value!r:.200}.{hint}")
        self.key, self.expected, self.hint = key, expected, hint

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, self.args


def convert_all(
    values: Mapping[str, Any],
    schema: Schema,
    owner: str,
    *,
    prefix: str = "",
    help_command: str = "",
    durations: bool = False,
) -> dict[str, Any]:
    """Returns every hparam of `schema`, from `values` or its default, as its declared type.

    Error messages name `owner` as the component, and put `prefix` before each key. With
    `durations`, strings such as "5ep" and "10%" are accepted for integers.
    """
    see = f" ({help_command})" if help_command else ""
    for key in values:
        if key not in schema:
            raise InputError(
                f"{prefix}{key} is not an hparam of {owner}.{suggestion(key, schema)}{see}"
            )
    converted = {}
    for key, hparam in schema.items():
        value = values.get(key, hparam.default)
        if value is REQUIRED:
            raise InputError(f"{owner} needs a value for {prefix}{key}.{see}")
        converted[key] = convert(value, hparam.annotation, prefix + key, durations=durations)
    return converted


_fields_of = functools.lru_cache(64)(read_schema)  # A plan has thousands of points.


def build(cls: Callable[..., T], values: Any, key: str) -> T:
    """An instance of a keyword-only dataclass from the mapping that the user gave for `key`."""
    return convert(values, cls, key)


def convert(value: Any, annotation: Any, key: str, *, durations: bool = False) -> Any:
    """Converts `value` to the type `annotation`, with lists as tuples. Errors name `key`."""
    origin, members = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if hasattr(value, "tolist"):  # NumPy and JAX values.
        value = value.tolist()
    if hasattr(value, "to_dict"):
        value = value.to_dict()

    def inner(item: Any, kind: Any, suffix: str = "") -> Any:
        return convert(item, kind, key + suffix, durations=durations)

    if origin is PathOrBucket:
        is_url = isinstance(value, str | os.PathLike) and is_in_bucket(value)
        return bucket_path(value, key) if is_url else inner(value, Path)
    if origin is Annotated:
        return _checked(inner(value, members[0]), members[1:], key, durations)
    if origin in (typing.Union, types.UnionType):
        return _first_that_fits(value, members, key, inner)
    if origin is Literal:
        return _choice(value, {str(member): member for member in members}, key)
    if origin in _SEQUENCES:
        if not isinstance(value, tuple | list):
            raise _WrongKind(key, "a list", value)
        fixed = origin is tuple and members and members[-1] is not ...
        if fixed and len(value) != len(members):
            raise InputError(f"{key} must have {len(members)} items, not {len(value)}.")
        kinds = members if fixed else [members[0] if members else Any] * len(value)
        return tuple(inner(item, kinds[i], f"[{i}]") for i, item in enumerate(value))
    if origin in _MAPPINGS:
        kind = members[1] if members else Any
        return {name: inner(item, kind, f".{name}") for name, item in _mapping(value, key).items()}
    if isinstance(origin, type) and dataclasses.is_dataclass(origin):
        if isinstance(value, origin):
            return value
        return origin(
            **convert_all(_mapping(value, key), _fields_of(origin), key, prefix=f"{key}.")
        )
    if isinstance(origin, enum.EnumMeta):
        return _enum_member(value, origin, key)
    if origin is int and durations and is_duration(value):
        return value
    return _scalar(value, origin, key) if origin in _SCALARS else _untyped(value, key)


def to_plain(value: Any) -> Any:
    """Converts `value` to JSON's types, which `convert` reads back. Sequences stay tuples."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return tuple(to_plain(item) for item in value)
    return value


_SCALARS = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
    Path: "a path",
}


def _scalar(value: Any, kind: type, key: str) -> Any:
    if kind in (bool, str) and isinstance(value, kind):
        return value
    if kind is Path and isinstance(value, str | os.PathLike) and os.fspath(value):
        refuse_url(value, key)
        return _path(Path(value), key)
    if kind in (int, float) and not isinstance(value, bool):
        number = float(value) if isinstance(value, str) and _NUMBER.fullmatch(value) else value
        with contextlib.suppress(OverflowError):
            is_number = isinstance(number, numbers.Real) and math.isfinite(number)
            if is_number and (kind is float or number == int(number)):
                return kind(number)
    raise _WrongKind(key, _SCALARS[kind], value)


def _path(path: Path, key: str) -> Path:
    try:
        path = path.expanduser()
        # Fails now for a name that is too long, instead of at some later access.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            path.lstat()
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"{key} is not a usable path ({cause}): {str(path)!r:.200}.") from None
    return path


def _untyped(value: Any, key: str) -> Any:
    if isinstance(value, tuple | list | Mapping):
        return convert(value, dict if isinstance(value, Mapping) else tuple, key)
    if isinstance(value, str) and _NUMBER.fullmatch(value) and "e" in value.lower():
        return float(value)  # YAML reads 1e-3 as text.
    if value is None or isinstance(value, str | int | float | enum.Enum | os.PathLike):
        return value
    raise _WrongKind(key, "a number, text, list or mapping, which JSON can hold", value)


def _mapping(value: Any, key: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise _WrongKind(key, "a mapping", value)
    for name in value:
        if not isinstance(name, str):
            raise InputError(f"{key} has the key {name!r}, which is not text. Put it in quotes.")
    return value


def _checked(value: Any, annotations: tuple[Any, ...], key: str, durations: bool) -> Any:
    if value is None or (durations and is_duration(value)):
        return value
    for check in annotations:
        if isinstance(check, Check) and not check.holds(value):
            raise InputError(f"{key} must be {check.description}, not {value!r}.")
    return value


def _first_that_fits(
    value: Any, members: tuple[Any, ...], key: str, inner: Callable[[Any, Any], Any]
) -> Any:
    if value is None and types.NoneType in members:
        return None
    failures = []
    for member in members:
        if member is types.NoneType:
            continue
        try:
            return inner(value, member)
        except _WrongKind as failure:
            if failure.key != key:  # The outer type matches; a nested value is wrong.
                raise
            failures.append(failure)
    expected = " or ".join(dict.fromkeys(failure.expected for failure in failures))
    raise _WrongKind(key, expected, value, "".join(failure.hint for failure in failures))


def _choice(value: Any, choices: Mapping[str, Any], key: str) -> Any:
    for name, choice in choices.items():
        is_same_number = type(choice) is int and type(value) is float and value == choice
        if is_same_number or str(value).strip().casefold() == name.casefold():
            return choice
    raise _WrongKind(key, "one of " + ", ".join(choices), value, suggestion(value, choices))


def _enum_member(value: Any, kind: Any, key: str) -> Any:
    if isinstance(value, enum.Enum):  # By name, so that another library's enum works too.
        value = value.name
    elif type(value) is int:
        with contextlib.suppress(ValueError):
            return kind(value)
    return _choice(value, kind.__members__, key)
