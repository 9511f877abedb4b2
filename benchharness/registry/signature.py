"""A component's signature is its schema: keyword-only parameters are its hparams."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

REQUIRED = inspect.Parameter.empty


@dataclasses.dataclass(frozen=True)
class Hparam:
    annotation: Any
    default: Any


Schema = dict[str, Hparam]


def read_schema(function: Callable[..., Any]) -> Schema:
    """The hparams of a function, or of a dataclass declared with `kw_only=True`."""
    return {
        name: Hparam(_annotation(parameter, function), _default(parameter, function))
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }


def with_hparams_of(fields: type) -> Callable[[Function], Function]:
    """Declares the fields of a keyword-only dataclass as the hparams behind `**kwargs`."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        named = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        added = inspect.signature(fields).parameters.values()
        function.__dict__["__signature__"] = signature.replace(parameters=[*named, *added])
        return function

    return decorate


def _default(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    field = getattr(function, "__dataclass_fields__", {}).get(parameter.name)
    if field is not None and field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return parameter.default


def _annotation(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    annotation = parameter.annotation
    if isinstance(annotation, str):
        # Not `get_type_hints`, which fails as a whole on one name imported under TYPE_CHECKING.
        module = sys.modules.get(getattr(function, "__module__", ""))
        scope = getattr(inspect.unwrap(function), "__globals__", vars(module) if module else {})
        try:
            annotation = eval(annotation, scope)
        except (NameError, AttributeError):
            annotation = parameter.empty
    if annotation is parameter.empty:
        kind = type(parameter.default)
        return kind if kind in (bool, int, float, str) else Any
    return annotation | None if parameter.default is None else annotation
