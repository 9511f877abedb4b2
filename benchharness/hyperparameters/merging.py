"""Merges layers of hparams. Later layers override earlier ones."""

from collections.abc import Mapping
from typing import Any

from benchharness.errors import InputError
from benchharness.formats.documents import MAX_DEPTH, too_deep

_MAX_NAME = 1000


def expand(layer: Any, source: str, prefix: str = "") -> dict[str, Any]:
    """Turns `{"a.b": 1}` into `{"a": {"b": 1}}` at any depth; `source` names it in errors."""
    if hasattr(layer, "to_dict"):
        layer = layer.to_dict()
    if not isinstance(layer, Mapping):
        raise InputError(f"{source} must be a mapping of hparams, not {layer!r:.200}.")
    expanded: dict[str, Any] = {}
    for dotted, value in layer.items():
        if not isinstance(dotted, str):
            raise InputError(f"{source} has the key {dotted!r}, which is not text.")
        name = prefix + dotted
        if name.count(".") >= MAX_DEPTH:
            raise too_deep(source)
        if len(name) > _MAX_NAME:
            raise InputError(f"{source} has a name of over {_MAX_NAME:,} characters: {name:.60}...")
        if isinstance(value, Mapping) or hasattr(value, "to_dict"):
            value = expand(value, source, f"{name}.")
        for key in reversed(dotted.split(".")):
            value = {key: value}
        _add(expanded, value, source, "")
    return expanded


def merge(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Nested mappings merge; any other value of `later` replaces the earlier one."""
    merged = dict(earlier)
    for key, value in later.items():
        both_nest = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both_nest else value
    return merged


def flatten(hparams: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The inverse of `expand`."""
    flat: dict[str, Any] = {}
    for key, value in hparams.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _add(target: dict[str, Any], addition: Mapping[str, Any], source: str, prefix: str) -> None:
    for key, value in addition.items():
        if key not in target:
            target[key] = value
        elif isinstance(value, dict) and isinstance(target[key], dict):
            _add(target[key], value, source, f"{prefix}{key}.")
        else:
            raise InputError(f"{source} sets {prefix}{key} twice.")
