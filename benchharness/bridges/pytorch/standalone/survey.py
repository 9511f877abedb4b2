"""Sums up all the state that an optimizer can reach, to tell whether any of it has changed."""

import collections
import functools
import itertools
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from .finding import code_objects

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "scipy", "jax", "jaxlib", "benchharness"}
_LIBRARIES |= {"_pytest"}  # It rewrites each `assert` into calls that lead to all its own state.
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_CODE = (
    *(type, types.ModuleType, types.FunctionType, types.MethodType, functools.partial),
    *(staticmethod, classmethod, property, Iterator),
)
_HOLDERS = (torch.optim.Optimizer, torch.nn.Module, types.SimpleNamespace)


class Survey:
    """
    Attributes:
        inside: Of what the roots hold in attributes and containers.
        outside: Of what their code holds: globals, closures, attributes of classes, iterators.
        words: The strings and names in that code and in what it holds.
    """

    def __init__(self, *roots: Any) -> None:
        self._seen: dict[int, Any] = {}
        self._code: list[Any] = []
        self.words: set[str] = set()
        self.inside, self.outside = self._summary(roots), []
        self.words.clear()
        while self._code:
            self.outside.append(self._summary(_held_by(self._code.pop())))

    def _summary(self, value: Any) -> Any:
        if isinstance(value, str):
            self.words.add(value)
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) in self._seen:
            return None
        self._seen[id(value)] = value
        if isinstance(value, _CODE):
            self._code.append(value)
            return None
        return [self._summary(part) for part in self._parts(value)]

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, torch.Tensor):
            entries = torch.zeros(()) if value.is_meta else value.detach().abs().double()
            grad = value.grad if isinstance(value, torch.nn.Parameter) else None
            return [entries.sum().item(), entries.square().sum().item(), grad, vars(value)]
        if isinstance(value, dict):
            # Merely looking a tensor's state up may leave an empty entry.
            return [part for item in value.items() if not _is_empty(item[1]) for part in item]
        if isinstance(value, list | tuple | set | frozenset | collections.deque):
            return list(value)
        if isinstance(value, random.Random):
            return [hash(value.getstate())]
        if isinstance(value, torch.Generator):
            return [value.get_state()]
        if type(value).__module__.partition(".")[0] == "numpy":
            source = getattr(value, "bit_generator", value)
            return [
                value.tobytes() if hasattr(value, "tobytes") else getattr(source, "state", None)
            ]
        if is_foreign(type(value).__module__) or isinstance(value, _HOLDERS):
            names = set(getattr(type(value), "__slots__", ())) - {"__weakref__", "__dict__"}
            slots = (getattr(value, name, None) for name in sorted(names))
            return [type(value), getattr(value, "__dict__", None), *slots]
        return []


def is_foreign(module: str | None) -> bool:
    """Whether its code is an optimizer's own, and not that of a library under it."""
    return (module or "").partition(".")[0] not in _LIBRARIES


def named_globals(function: types.FunctionType) -> list[Any]:
    """The globals that it names, and the members that it names of modules among them."""
    names = sorted({name for code in code_objects(function.__code__) for name in code.co_names})
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [m for m in found if isinstance(m, types.ModuleType) and is_foreign(m.__name__)]
    return found + [vars(m)[name] for m in modules for name in names if name in vars(m)]


def _is_empty(value: Any) -> bool:
    return type(value) is dict and not value


def _held_by(code: Any) -> list[Any]:
    if isinstance(code, type):
        return [dict(vars(base)) for base in code.__mro__ if is_foreign(base.__module__)]
    if isinstance(code, types.FunctionType) and is_foreign(code.__globals__.get("__name__")):
        words = [(c.co_consts, c.co_varnames, c.co_names) for c in code_objects(code.__code__)]
        cells = [cell.cell_contents for cell in code.__closure__ or () if cell != types.CellType()]
        return [
            words,
            cells,
            code.__defaults__,
            code.__kwdefaults__,
            vars(code),
            named_globals(code),
        ]
    if isinstance(code, types.GeneratorType):
        return [code.gi_frame and [code.gi_frame.f_lasti, dict(code.gi_frame.f_locals)]]
    if isinstance(code, Iterator):  # Few show their place, so the others count as changed.
        return [repr(code) if isinstance(code, itertools.count) else next(_UNIQUE)]
    wrapped = ("__wrapped__", "__func__", "__self__", "fget", "func", "args", "keywords")
    return [] if isinstance(code, types.ModuleType) else [getattr(code, n, None) for n in wrapped]


_UNIQUE = itertools.count()
