"""Turns a PyTorch optimizer class into a component, without importing PyTorch unasked."""

import dataclasses
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from benchharness.bridges.signatures import hparams_in
from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.bounds import NonNegative
from benchharness.hyperparameters.schema import Role
from benchharness.params.roles import PRODUCT_ROLES, Roles
from benchharness.registry.table import Adapted, Library

LIBRARY_NAME = "torch.optim"
_RATE_NAMES = ("lr", "learning_rate")
_TORCH_MUON = {"only_roles": ("input", "hidden"), "rest_lr_ratio": 0.1, "flatten_kernels": True}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BridgeHparams:
    """The hparams that every class gets besides its own."""

    only_roles: tuple[Role, ...] | None = None
    rest_lr_ratio: NonNegative = 1.0
    rest_hparams: Mapping[str, Any] | None = None
    flatten_kernels: bool = False
    group_flag: str | None = None

    def __post_init__(self) -> None:
        given = {
            "group_flag": self.group_flag,
            "rest_hparams": self.rest_hparams,
            "rest_lr_ratio": self.rest_lr_ratio != 1,
        }
        if self.only_roles is None and (key := next(filter(given.get, given), None)):
            raise InputError(
                f"opt_hparams.{key} needs opt_hparams.only_roles, which tells the class's own "
                'tensors from the rest, such as ["input", "hidden"].'
            )


@dataclasses.dataclass(frozen=True)
class TorchClass:
    """A class with the values of its hparams."""

    cls: type
    hparams: Mapping[str, Any]
    bridge: BridgeHparams

    @property
    def rate_name(self) -> str | None:
        parameters = _parameters(self.cls)
        return next(
            (name for name in _RATE_NAMES if name in parameters),
            "lr" if "**" in parameters else None,
        )

    @property
    def declares_rate(self) -> bool:
        return self.rate_name in _parameters(self.cls)

    @property
    def first_parameter(self) -> str:
        return next(iter(inspect.signature(self.cls).parameters))

    @property
    def makes_groups(self) -> bool:
        return self.first_parameter in ("model", "named_parameters", "named_params")

    @property
    def has_eval(self) -> bool:
        return hasattr(self.cls, "eval") and hasattr(self.cls, "train")

    @property
    def arguments(self) -> dict[str, Any]:
        """Without the defaults of base classes, since the class may give those other values."""
        declared, known = inspect.signature(self.cls).parameters, _parameters(self.cls)
        return {
            name: value
            for name, value in self.hparams.items()
            if name in declared or name not in known or not _is_default(value, known[name])
        }

    @property
    def undeclared(self) -> list[str]:
        """The hparams that only `**kwargs` takes."""
        return sorted(self.hparams.keys() - _parameters(self.cls).keys())

    def takes(self, roles: Roles, path: str) -> bool:
        """Whether the class trains this tensor, rather than AdamW."""
        chosen, tensor = self.bridge.only_roles, roles[path]
        is_vector = tensor.role in PRODUCT_ROLES and len(tensor.layer_shape) < 2
        return chosen is None or (tensor.role in chosen and not is_vector)

    def group_names(self, roles: Roles) -> dict[str, str]:
        flag = self.bridge.group_flag
        rest = f"{flag}=False" if flag else "torch.optim.AdamW"
        return {path: rest for path in roles if not self.takes(roles, path)}


def _is_default(value: Any, parameter: inspect.Parameter) -> bool:
    return (tuple(value) if isinstance(value, list) else value) == parameter.default


def is_torch_class(value: Any) -> bool:
    optim = sys.modules.get(LIBRARY_NAME)
    return optim is not None and isinstance(value, type) and issubclass(value, optim.Optimizer)


def adapt(cls: Any) -> Adapted:
    shared = inspect.signature(BridgeHparams).parameters

    def build(learning_rate: Any, **hparams: Any) -> TorchClass:
        own = {key: value for key, value in hparams.items() if key not in shared}
        return TorchClass(cls, own, BridgeHparams(**{key: hparams[key] for key in shared}))

    defaults = _TORCH_MUON if issubclass(cls, getattr(_optim(), "Muon", ())) else {}
    own = _parameters(cls)
    parameters = [
        inspect.Parameter("learning_rate", inspect.Parameter.POSITIONAL_ONLY),
        *(p for name, p in own.items() if name not in (*_RATE_NAMES, *shared, "**")),
        *(p.replace(default=defaults.get(name, p.default)) for name, p in shared.items()),
        *([own["**"]] if "**" in own else []),
    ]
    build.__dict__["__signature__"] = inspect.Signature(parameters)
    rate = next((own[name].default for name in _RATE_NAMES if name in own), None)
    return Adapted(build, bridge="PyTorch", takes_any="**" in own, default_rate=rate)


def _parameters(cls: type) -> dict[str, inspect.Parameter]:
    """With those that `**kwargs` passes on to a base class; else that stays, under `**`."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__[: cls.__mro__.index(_optim().Optimizer)]:
        if "__init__" not in vars(base):
            continue
        first = list(inspect.signature(base).parameters)[:1]
        own = {"**" if p.kind is p.VAR_KEYWORD else p.name: p for p in hparams_in(base, first)}
        if found:  # The subclass supplies what its base requires.
            own = {name: p for name, p in own.items() if name == "**" or p.default is not p.empty}
            if own.keys() <= {"**"}:
                continue
            del found["**"]
        found = own | found
        if "**" not in found:
            break
    return found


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
