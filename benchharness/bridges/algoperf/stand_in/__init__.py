"""Provides the parts of the package `algoperf` that submissions import, where it is missing."""

import importlib
import importlib.abc
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any

_MODULES = ("algoperf", "algoperf.spec", "algoperf.jax_sharding_utils")


class _StandIn(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=name == "algoperf") if name in _MODULES else None

    def exec_module(self, module: types.ModuleType) -> None:
        if child := module.__name__.partition(".")[2]:
            names = vars(importlib.import_module(f"{__name__}.{child}"))
            vars(module).update({k: v for k, v in names.items() if not k.startswith("_")})


_FINDER = _StandIn()


def offer() -> None:
    """Python asks the last finder last, so an installed `algoperf` is preferred."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)
