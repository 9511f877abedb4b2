"""What builds an optimizer, with the settings that say how it is grouped and driven."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .failures import Refusal
from .finding import MORE, RATE_NAMES, is_plain

MATRIX_ROLES = ("input", "hidden", "head")

Builder = Callable[..., Any]
"""A class, a partial of one or a function, whose first argument takes the parameters."""


@dataclasses.dataclass(frozen=True)
class Call:
    """A call that the training loop makes at every `every`th step, or never if that is 0.

    `gradient` is what it finds in `.grad`: `same`, `fresh` or `sampled_labels`. A context
    manager is entered, and the gradient is computed inside it.
    """

    method: str
    every: int = 1
    gradient: str = "same"
    arguments: Mapping[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All but `builder` and `name` are `opt_hparams`, in JSON's types. See `from_hparams`."""

    builder: Builder
    name: str = "the optimizer"
    hparams: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    only_roles: Sequence[str] | None = None
    rest_lr_ratio: float = 1.0
    rest_hparams: Mapping[str, Any] | None = None
    group_hparams: Mapping[str, Any] | None = None
    group_flag: str | None = None
    flatten_kernels: bool = False
    calls: Sequence[Call] = (Call("step"),)

    @classmethod
    def from_hparams(cls, builder: Builder, name: str, hparams: Mapping[str, Any]) -> "Recipe":
        """`hparams` are a trial's `opt_hparams`, as in its `hparams.json`."""
        shared = {field.name for field in dataclasses.fields(cls)[3:]}
        settings = {key: hparams[key] for key in shared if hparams.get(key) is not None}
        if "calls" in settings:
            settings["calls"] = [Call(**call) for call in settings["calls"]]
        own = {key: value for key, value in hparams.items() if key not in shared}
        return cls(builder, name, own, **settings)

    def __post_init__(self) -> None:
        given = {
            "group_flag": self.group_flag,
            "rest_hparams": self.rest_hparams,
            "rest_lr_ratio": self.rest_lr_ratio != 1,
        }
        if self.only_roles is None and (key := next(filter(given.get, given), None)):
            raise Refusal(
                f"opt_hparams.{key} needs opt_hparams.only_roles, which tells the class's own "
                'tensors from the rest, such as ["input", "hidden"].'
            )
        if "lr" in (self.group_hparams or {}):
            raise Refusal("opt_hparams.group_hparams cannot set lr. Use lr_hparams.base_lr.")
        if all(call.method != "step" for call in self.calls):
            raise Refusal(
                "opt_hparams.calls must show where the step comes: add {method: step}, or "
                "{method: step, every: 0} if the other methods take its place."
            )

    @functools.cached_property
    def options(self) -> dict[str, inspect.Parameter]:
        return options_of(self.builder)

    @property
    def rate_name(self) -> str | None:
        declared = (name for name in RATE_NAMES if name in self.options)
        return next(declared, "lr" if MORE in self.options else None)

    @property
    def first_name(self) -> str:
        return next(iter(inspect.signature(self.builder).parameters))

    @property
    def takes(self) -> str:
        """What its first argument is: `params`, `named_parameters` or `model`."""
        if self.first_name.startswith("named"):
            return "named_parameters"
        return "model" if self.first_name in ("model", "module", "net", "network") else "params"

    @property
    def undeclared(self) -> list[str]:
        """The hparams that only `**kwargs` takes."""
        return sorted(self.hparams.keys() - self.options.keys())

    def chooses(self, role: str, ndim: int) -> bool:
        """Whether `only_roles` covers such a tensor."""
        is_vector = role in MATRIX_ROLES and ndim < 2
        return self.only_roles is None or (role in self.only_roles and not is_vector)

    def build(self, first: Any, rate: float) -> Any:
        declared, arguments = inspect.signature(self.builder).parameters, {}
        for name, value in self.hparams.items():
            default = (
                self.options[name].default if name in self.options else inspect.Parameter.empty
            )
            value = tuple(value) if isinstance(value, list) else value
            if value is None and default is not inspect.Parameter.empty and not is_plain(default):
                continue  # It stands for a default that JSON cannot hold.
            # A class may give the options of its base other values than their defaults.
            if name in declared or not is_plain(default) or value != default:
                arguments[name] = _like(default, value)
        return self.builder(
            first, **({self.rate_name: rate} if self.rate_name else {}), **arguments
        )


def options_of(builder: Builder) -> dict[str, inspect.Parameter]:
    """Its arguments after the first, with those of the optimizer that `**kwargs` goes to."""
    if isinstance(builder, functools.partial):
        return _options_of_partial(builder)
    if not isinstance(builder, type):
        return _declared(builder)
    found: dict[str, inspect.Parameter] = {}
    for base in builder.__mro__:
        if base in (torch.optim.Optimizer, object):
            break
        if "__init__" not in vars(base):
            continue
        found = _passing_on(found, _declared(base)) if found else _declared(base)
        if MORE not in found:
            break
    return found


def _options_of_partial(partial: "functools.partial[Any]") -> dict[str, inspect.Parameter]:
    found = options_of(partial.func)
    for name, value in partial.keywords.items():
        if MORE in found and isinstance(value, type) and issubclass(value, torch.optim.Optimizer):
            found = _passing_on(found, options_of(value))
        found.pop(name, None)
    for name, value in partial.keywords.items():
        found[name] = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value)
    return found


def _passing_on(
    outer: dict[str, inspect.Parameter], inner: dict[str, inspect.Parameter]
) -> dict[str, inspect.Parameter]:
    """The outer one supplies what the inner one requires."""
    inner = {name: p for name, p in inner.items() if name == MORE or p.default is not p.empty}
    if inner.keys() <= {MORE}:
        return outer
    return inner | {name: p for name, p in outer.items() if name != MORE}


def _declared(builder: Builder) -> dict[str, inspect.Parameter]:
    others = list(inspect.signature(builder).parameters.values())[1:]
    named = (p for p in others if p.kind is not p.VAR_POSITIONAL)
    return {MORE if p.kind is p.VAR_KEYWORD else p.name: p for p in named}


def _like(default: Any, value: Any) -> Any:
    """A member of an enum, or a dtype, is given by its name."""
    if isinstance(value, str) and isinstance(default, enum.Enum):
        return type(default)[value]
    if isinstance(value, str) and isinstance(default, torch.dtype):
        return getattr(torch, value.removeprefix("torch."))
    return value
