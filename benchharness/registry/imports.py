"""Finds the user's own modules that a plugin imports, as opposed to installed libraries."""

import ast
import contextlib
import functools
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


def own_modules(names: Iterable[str], own_package: str = "") -> dict[str, Path]:
    """The files of the user's modules among `names`, and of those that they import in turn.

    It reads the source, so it also finds an import inside a function that has not run yet.
    `own_package` counts as the user's even if it is installed.
    """
    found: dict[str, Path] = {}
    waiting, seen = list(names), {""}
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        package = name.partition(".")[0]
        if package != own_package and _is_library(package):
            continue
        waiting.append(name.rpartition(".")[0])
        spec = _find(name)
        if spec and spec.origin and spec.origin.endswith(".py") and Path(spec.origin).is_file():
            found[name] = Path(spec.origin).resolve()
            waiting += imported_names(found[name].read_bytes(), spec.parent)
    return found


@functools.cache
def imported_names(source: bytes, package: str | None = None) -> tuple[str, ...]:
    """Every name in the import statements of `source` that could be a module."""
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):  # Python reports it, if the module is ever imported.
        return ()
    names = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{base}.{alias.name}" for alias in node.names]
    return tuple(names)


def _is_library(package: str) -> bool:
    spec = _find(package)
    if spec is None or package in ("benchharness", "__main__"):
        return True
    places = map(Path, spec.submodule_search_locations or [spec.origin or ""])
    return all(
        place.parent == Path(sysconfig.get_path("stdlib"))
        or place.parent.name in ("site-packages", "dist-packages")
        or any(place.parent.glob(f"{package}-*.dist-info/RECORD"))  # From `pip install --target`.
        for place in places
    )


def _find(name: str) -> ModuleSpec | None:
    """Unlike `importlib.util.find_spec`, it does not import a submodule's parents."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent, _, child = name.rpartition(".")
    if not parent:
        return importlib.util.find_spec(name)
    folders = getattr(_find(parent), "submodule_search_locations", None)
    if not folders or not (spec := PathFinder.find_spec(child, list(folders))):
        return None
    if spec.origin:
        return importlib.util.spec_from_file_location(name, spec.origin)
    namespace = ModuleSpec(name, None)
    namespace.submodule_search_locations = [str(Path(folder, child)) for folder in folders]
    return namespace
