"""Turns what builds a PyTorch optimizer into a component, without importing PyTorch unasked."""

import contextlib
import dataclasses
import enum
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from benchharness.bridges.pytorch.standalone.failures import Refusal
from benchharness.bridges.pytorch.standalone.finding import (
    MORE,
    RATE_NAMES,
    is_plain,
    is_torch_class,
    under_partials,
)
from benchharness.bridges.signatures import as_hparam, as_unset
from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.bounds import Count, NonNegative
from benchharness.hyperparameters.schema import Role
from benchharness.hyperparameters.values import to_plain
from benchharness.registry.table import Adapted, Library

if TYPE_CHECKING:
    from benchharness.bridges.pytorch.standalone.recipe import Recipe
    from benchharness.params.roles import Roles

LIBRARY_NAME = "torch.optim"
_TORCH_MUON = {"only_roles": ("input", "hidden"), "rest_lr_ratio": 0.1, "flatten_kernels": True}
_TAKES_TENSORS = re.compile(r"param(s|eters|_groups)$|^(groups|model|module|net|network)$")
_TAKES_RATE = re.compile(r"lr|rate|step_?size|schedule")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallHparams:
    method: str
    every: Count = 1
    gradient: Literal["same", "fresh", "sampled_labels"] = "same"
    arguments: Mapping[str, Any] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class BridgeHparams:
    """The hparams that every class gets besides its own."""

    only_roles: tuple[Role, ...] | None = None
    rest_lr_ratio: NonNegative = 1.0
    rest_hparams: Mapping[str, Any] | None = None
    flatten_kernels: bool = False
    group_flag: str | None = None
    group_hparams: Mapping[str, Any] | None = None
    calls: tuple[CallHparams, ...] | None = None


@dataclasses.dataclass(frozen=True)
class TorchClass:
    """A class, or anything else that builds an optimizer, with the values of its hparams."""

    builder: Callable[..., Any]
    hparams: Mapping[str, Any]

    def recipe(self, name: str = "the optimizer") -> "Recipe":
        from benchharness.bridges.pytorch.standalone.recipe import Recipe

        try:
            return Recipe.from_hparams(self.builder, name, to_plain(self.hparams))
        except Refusal as refusal:
            raise InputError(str(refusal)) from None

    def group_names(self, roles: "Roles") -> dict[str, str]:
        recipe = self.recipe()
        rest = f"{recipe.group_flag}=False" if recipe.group_flag else "torch.optim.AdamW"
        return {p: rest for p, t in roles.items() if not recipe.chooses(t.role, len(t.layer_shape))}


def builds_torch_optimizer(function: Callable[..., Any]) -> bool:
    """It takes the parameters first, where an optax function takes the learning rate."""
    if is_torch_class(under_partials(function)):
        return True
    first = next(iter(inspect.signature(function).parameters), "")
    if _TAKES_TENSORS.search(first):
        return True
    if _TAKES_RATE.search(first) or not (torch := sys.modules.get("torch")):
        return False
    with contextlib.suppress(Exception):  # Its argument's name says nothing, so try it.
        others = list(inspect.signature(function).parameters.values())[1:]
        required = {p.name: 0.1 for p in others if p.default is p.empty and p.kind < p.VAR_KEYWORD}
        built = function([torch.nn.Parameter(torch.eye(2))], **required)
        return hasattr(built[0] if type(built) in (list, tuple) else built, "param_groups")
    return False


def adapt(builder: Callable[..., Any]) -> Adapted:
    is_muon = getattr(_optim(), "Muon", None) in getattr(under_partials(builder), "__mro__", ())
    from benchharness.bridges.pytorch.standalone.recipe import options_of

    def build(learning_rate: Any, **hparams: Any) -> TorchClass:
        return TorchClass(builder, hparams)

    return with_options(build, options_of(builder), is_muon)


def with_options(
    build: Callable[..., Any], own: Mapping[str, inspect.Parameter], is_muon: bool
) -> Adapted:
    """Gives `build` the hparams of a class that has these options."""

    def hparam(option: inspect.Parameter) -> inspect.Parameter:
        if option.default is option.empty or is_plain(option.default):
            return as_hparam(option)
        return as_unset(
            option, type(option.default) if isinstance(option.default, enum.Enum) else Any
        )

    shared = inspect.signature(BridgeHparams).parameters
    defaults = _TORCH_MUON if is_muon else {}
    parameters = [
        inspect.Parameter("learning_rate", inspect.Parameter.POSITIONAL_ONLY),
        *(hparam(p) for name, p in own.items() if name not in (*RATE_NAMES, *shared, MORE)),
        *(p.replace(default=defaults.get(name, p.default)) for name, p in shared.items()),
        *([own[MORE]] if MORE in own else []),
    ]
    build.__dict__["__signature__"] = inspect.Signature(parameters)
    rate = next((own[name].default for name in RATE_NAMES if name in own), None)
    return Adapted(build, bridge="PyTorch", takes_any=MORE in own, default_rate=rate)


def _optim() -> Any:
    try:
        return importlib.import_module(LIBRARY_NAME)
    except ModuleNotFoundError as error:
        raise InputError(
            f'this needs PyTorch ({error}). In the checkout: pip install ".[torch]"'
        ) from None


def _names() -> list[str]:
    optim = _optim()
    classes = (name for name, value in vars(optim).items() if is_torch_class(value))
    return sorted(f"{LIBRARY_NAME}.{name}" for name in classes if name not in _UNUSABLE)


_UNUSABLE = {
    "Optimizer": "is only the base class of the others",
    "SparseAdam": "takes only sparse gradients, and those of JAX are dense. Use torch.optim.Adam",
}


def _find(name: str) -> Callable[..., Any]:
    names, short = _names(), name.removeprefix(f"{LIBRARY_NAME}.")
    if short in _UNUSABLE:
        raise InputError(f"{name} {_UNUSABLE[short]}.")
    if name not in names:
        raise InputError(
            f"there is no optimizer named {name!r}.{suggestion(name, names)} "
            f"(benchharness list optimizers {LIBRARY_NAME})"
        )
    return getattr(_optim(), short)


LIBRARY = Library(_names, _find)
