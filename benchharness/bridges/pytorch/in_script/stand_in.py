"""What a script or an optimizer's file may import of the harness, where that is not installed."""

from __future__ import annotations

import importlib.util
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

registered: dict[str, tuple[Any, Any]] = {}
"""By name, each optimizer with its `search`."""


class Finder:
    """Python asks it last, so an installed harness is preferred."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == "benchharness.script":
            file = Path(__file__).parents[3] / "script.py"
            return importlib.util.spec_from_file_location(name, file)
        if name in modules():
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return modules()[spec.name]

    def exec_module(self, module: ModuleType) -> None:
        pass


def modules() -> dict[str, ModuleType]:
    package, registry = ModuleType("benchharness"), ModuleType("benchharness.registry")
    vars(registry)["optimizers"] = SimpleNamespace(register=_register)
    vars(package).update(registry=registry, __path__=[])
    return {module.__name__: module for module in (package, registry)}


def _register(name: str, *, search: Any = None, **others: Any) -> Any:
    def add(builder: Any) -> Any:
        registered[name] = builder, search
        return builder

    return add
