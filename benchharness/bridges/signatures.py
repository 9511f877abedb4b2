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
            # `weight_decay=0` takes fractions too.
            is_count = type(parameter.default) is int and parameter.annotation in (int, "int")
            annotation = int if is_count and parameter.default else _kind(parameter.default)
            if re.search(r"\b(None|Optional)", str(parameter.annotation)):
                annotation |= None
            hparams.append(parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=annotation))
    return hparams


def _kind(default: Any) -> Any:
    return type(default) if type(default) in (bool, float, str) else Any


def _is_plain(default: Any) -> bool:
    if callable(default) or hasattr(default, "shape"):
        return False
    try:
        return convert(default, _kind(default), "") == default and not hasattr(default, "value")
    except InputError:
        return False
