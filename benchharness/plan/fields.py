"""Reads the parts of a study file, so that every error names the key at fault."""

import collections
import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from benchharness.errors import InputError, suggestion
from benchharness.formats.documents import parse_json
from benchharness.hyperparameters.merging import expand, flatten
from benchharness.hyperparameters.schema import TOKENIZER_FILE
from benchharness.hyperparameters.values import convert, convert_all
from benchharness.plan.manifest import UNDECIDED
from benchharness.registry.signature import read_schema

T = TypeVar("T")

ALL_WORKLOADS = "workloads, counting each value under vary, scale and budget"
_MAX_ENTRIES = 1000


class Reference(NamedTuple):
    """A path in a study file."""

    key: str
    written: str
    path: Path


_references: contextvars.ContextVar[list[Reference]] = contextvars.ContextVar("references")


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    """Prefixes any `InputError` with `place`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def read_fields(cls: Callable[..., T], entry: Any, key: str) -> T:
    """An instance of a keyword-only dataclass. `key` is empty at the top of the file."""
    schema, prefix = read_schema(cls), f"{key}." if key else ""
    if not isinstance(entry, Mapping):
        raise InputError(f"{key or 'a study'} must be a mapping, not {entry!r:.100}.")
    for name in entry:
        if name not in schema:
            hint = suggestion(name, schema) or f" The keys are {', '.join(schema)}."
            raise InputError(f"{prefix}{name} is not a known key.{hint}")
    given = {name: value for name, value in entry.items() if value is not None}
    return cls(**convert_all(given, schema, "the study", prefix=prefix))


def read_layer(entry: Any, key: str, base: Path) -> dict[str, Any]:
    """Reads one set of hparam overrides into a flat dict with dotted keys."""
    layer = flatten(expand(parse_json(entry, key) if isinstance(entry, str) else entry, key))
    if "rng_seed" in layer:
        raise InputError(f"{key} sets rng_seed, but the study gives each trial its own. Use seed.")
    if layer.get("teacher_checkpoint") is not None:
        teacher = relative_to(base, layer["teacher_checkpoint"], f"{key}.teacher_checkpoint")
        layer["teacher_checkpoint"] = str(teacher.resolve())
    if isinstance(tokenizer := layer.get("tokenizer"), str) and _is_tokenizer_path(tokenizer, base):
        layer["tokenizer"] = str(relative_to(base, tokenizer, f"{key}.tokenizer").resolve())
    return {name: value for name, value in layer.items() if value != {}}


def _is_tokenizer_path(name: str, base: Path) -> bool:
    with contextlib.suppress(OSError):  # Too long for a file's name.
        is_file = name not in ("bytes", "characters") and (base / name).is_file()
        has_suffix = name.lower().endswith((".json", ".model"))
        return is_file or has_suffix or (base / name / TOKENIZER_FILE).is_file()
    return False


def check_count(count: int, what: str) -> None:
    if count > _MAX_ENTRIES:
        raise InputError(f"a study may have up to {_MAX_ENTRIES:,} {what}.")


def refuse_repeated(items: Iterable[Hashable], key: str) -> None:
    if repeated := [item for item, count in collections.Counter(items).items() if count > 1]:
        raise InputError(f"{key} has {repeated[0]} twice.")


def read_names(entries: Any, key: str) -> Mapping[str, Any]:
    if not isinstance(entries, Mapping) or not entries:
        raise InputError(f"{key} must map one or more names to their settings.")
    for name in entries:
        if not isinstance(name, str):
            raise InputError(f"{key} has the name {name!r}, which is not text. Put it in quotes.")
        if not (name.strip() and name.isprintable() and len(name) <= 100) or name == UNDECIDED:
            raise InputError(
                f"{key} has the name {name!r:.120}. A name has 1 to 100 printable characters, and "
                f"is not {UNDECIDED!r}."
            )
    return entries


def relative_to(base: Path, path: Any, key: str) -> Path:
    full = base / convert(path, Path, key)
    _references.get([]).append(Reference(key, str(path), full))
    return full


@contextlib.contextmanager
def noting_references() -> Iterator[list[Reference]]:
    """Yields a list that gets every path given to `relative_to`."""
    token = _references.set([])
    try:
        yield _references.get()
    finally:
        _references.reset(token)
