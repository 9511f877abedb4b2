"""Brings a user's optax-style function into the harness's form."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any, get_origin

from benchharness.bridges.signatures import as_unset, has_sentinel, hparams_in
from benchharness.registry.signature import REQUIRED, Schema, read_schema
from benchharness.registry.table import Adapted

MASK_NAMES = ("decay_mask", "weight_decay_mask", "mask")

_Parameter = inspect.Parameter


def adapt_function(function: Callable[..., Any]) -> Adapted:
    """Every parameter after the learning rate is an hparam, unless the harness supplies it."""
    parameters = inspect.signature(function).parameters
    first = next(iter(parameters.values()), None)
    declared = read_schema(function)
    if first and first.kind not in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        rate, is_positional = first.name, True
    elif "learning_rate" in declared and declared["learning_rate"].default is REQUIRED:
        rate, is_positional = "learning_rate", False
    else:
        return Adapted(function)  # Calling it explains what is missing.

    unset = {k: as_unset(p) for k, p in parameters.items() if k != rate and has_sentinel(p)}
    declared = {
        k: v for k, v in declared.items() if k not in (rate, *unset) and _fits_json(v.default)
    }
    others = {k: p for k, p in parameters.items() if k not in (rate, *unset, *declared)}
    supplied = {"roles": "roles"} if "roles" in others else {}
    if "key" in others and others["key"].default is REQUIRED:
        supplied["key"] = "key"
    # `mask` is the weight decay's only in optax's own style, where that is positional too.
    masks = MASK_NAMES if "weight_decay" in others else MASK_NAMES[:1]
    if mask := next((name for name in masks if name in others), None):
        supplied["decay_mask"] = mask

    skipped = {rate, *unset, *declared, *supplied.values()}
    skipped |= {name for name, p in others.items() if p.kind is p.POSITIONAL_ONLY}
    found = hparams_in(function, skipped)
    implicit = [_with_bounds(p, others[p.name]) for p in found if p.kind is p.KEYWORD_ONLY]
    rest = [p for p in found if p.kind is p.VAR_KEYWORD]

    def build(learning_rate: Any, /, **given: Any) -> Any:
        given = {supplied.get(k, k): v for k, v in given.items() if k not in unset or v is not None}
        if is_positional:
            return function(learning_rate, **given)
        return function(learning_rate=learning_rate, **given)

    set_signature(build, supplied, [*implicit, *unset.values(), *as_parameters(declared), *rest])
    return Adapted(
        build,
        takes_any=bool(rest),
        implicit=frozenset(p.name for p in implicit),
        default_rate=parameters[rate].default,
    )


def set_signature(
    build: Callable[..., Any], supplied: Iterable[str], hparams: Iterable[inspect.Parameter]
) -> None:
    """Declares the rate, then the other arguments that the harness supplies, then the hparams."""
    rate = _Parameter("_rate", _Parameter.POSITIONAL_ONLY)
    own = [_Parameter(name, _Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in supplied]
    build.__signature__ = inspect.Signature([rate, *own, *hparams])  # type: ignore[attr-defined]


def as_parameters(schema: Schema) -> list[inspect.Parameter]:
    return [
        _Parameter(name, _Parameter.KEYWORD_ONLY, default=own.default, annotation=own.annotation)
        for name, own in schema.items()
    ]


def _with_bounds(hparam: inspect.Parameter, written: inspect.Parameter) -> inspect.Parameter:
    has_bounds = get_origin(written.annotation) is Annotated
    return hparam.replace(annotation=written.annotation) if has_bounds else hparam


def _fits_json(default: Any) -> bool:
    """Functions, dtypes and optax transformations stay at their defaults."""
    if isinstance(default, tuple):
        return all(map(_fits_json, default))
    return default is REQUIRED or not callable(default)
