"""Reads hparams from a signature that was not written for the harness."""

import inspect
import re
from collections.abc import Callable, Collection
from typing import Any

from benchharness.errors import InputError
from benchharness.hyperparameters.values import convert
from benchharness.registry.signature import REQUIRED


def hparams_in(function: Callable[..., Any], supplied: Collection[str]) -> list[inspect.Parameter]:
    """The parameters that the harness does not supply, as keyword-only ones.

    Foreign annotations are often loose, so the default decides the type, and a parameter whose
    default JSON cannot hold is no hparam. `**kwargs` is kept, and takes any further ones.
    """
    hparams = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name in supplied or parameter.kind is parameter.VAR_POSITIONAL:
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            hparams.append(parameter)
        elif parameter.default is REQUIRED or _is_plain(parameter.default):
            hparams.append(as_hparam(parameter))
    return hparams


def as_hparam(parameter: inspect.Parameter) -> inspect.Parameter:
    # `weight_decay=0` takes fractions too.
    is_count = type(parameter.default) is int and parameter.annotation in (int, "int")
    annotation = int if is_count and parameter.default else _kind(parameter.default)
    if re.search(r"\b(None|Optional)", str(parameter.annotation)):
        annotation |= None
    return parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=annotation)


def as_unset(parameter: inspect.Parameter, annotation: Any = Any) -> inspect.Parameter:
    """For a default that JSON cannot hold, such as a sentinel. None then stands for it."""
    declared = {str(kind): kind for kind in (bool, int, float, str)}
    annotation = declared.get(str(parameter.annotation), annotation)
    return parameter.replace(kind=parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def has_sentinel(parameter: inspect.Parameter) -> bool:
    """Whether it takes plain values, though its default is none."""
    default = parameter.default
    is_marker = type(default) is object or default is ...
    takes_plain = re.match(r"(<class ')?(bool|int|float|str)\b", str(parameter.annotation))
    is_other = default is not REQUIRED and not isinstance(default, int | float | str | None)
    return bool(is_marker or (takes_plain and is_other))


def _kind(default: Any) -> Any:
    return type(default) if type(default) in (bool, float, str) else Any


def _is_plain(default: Any) -> bool:
    if callable(default) or hasattr(default, "shape"):
        return False
    try:
        return convert(default, _kind(default), "") == default and not hasattr(default, "value")
    except InputError:
        return False
