"""Loads users' components from files, modules and entry points."""

import dataclasses
import hashlib
import importlib
import importlib.metadata
import sys
import traceback
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchharness.errors import InputError
from benchharness.formats.documents import PathLike

ENTRY_POINT_GROUP = "benchharness.plugins"


@dataclasses.dataclass(frozen=True)
class Plugin:
    name: str
    module_name: str
    source_hash: str


_loaded: dict[str, Plugin] = {}
_entry_points_loaded = False


def load_plugins(sources: Iterable[PathLike]) -> list[Plugin]:
    """Imports each `.py` file or module. A file runs again only if it has changed."""
    return [_load(str(source)) for source in sources]


def is_file(source: str) -> bool:
    """Whether a plugin is given as a file, and not as the name of a module."""
    return source.lower().endswith(".py") or "/" in source


def load_entry_points() -> None:
    """Imports the plugins of installed packages, once."""
    global _entry_points_loaded
    if _entry_points_loaded:
        return
    _entry_points_loaded = True  # Set first: a plugin may look a component up.
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        _load(entry_point.module)
        if entry_point.attr:
            _run_user_code(entry_point.value, lambda point=entry_point: point.load()())


def plugins_defining(functions: Iterable[Callable[..., Any]]) -> list[Plugin]:
    """The loaded plugins in which any of `functions` was defined."""
    modules = {getattr(function, "__module__", "") + "." for function in functions}
    return [
        plugin
        for plugin in _loaded.values()
        if any(module.startswith(plugin.module_name + ".") for module in modules)
    ]


def _load(source: str) -> Plugin:
    # `python -m` searches the working directory, so the installed command must too.
    if "" not in sys.path:
        sys.path.append("")
    plugin = _load_file(Path(source).expanduser()) if is_file(source) else _load_module(source)
    _loaded[plugin.module_name] = plugin
    return plugin


def _load_file(path: Path) -> Plugin:
    if not path.is_file():
        raise InputError(f"the plugin file {path} does not exist.")
    path = path.resolve()
    # A unique module name, so that a plugin called `optax.py` does not shadow optax.
    module_name = f"benchharness_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    plugin = Plugin(path.stem, module_name, _source_hash([path]))
    if _loaded.get(module_name) != plugin:
        module = sys.modules[module_name] = types.ModuleType(module_name)
        module.__file__ = str(path)
        _run_user_code(
            str(path), lambda: exec(compile(path.read_bytes(), path, "exec"), vars(module))
        )
    return plugin


def _load_module(name: str) -> Plugin:
    module = _run_user_code(name, lambda: importlib.import_module(name))
    if hasattr(module, "__path__"):
        files = sorted(file for folder in module.__path__ for file in Path(folder).rglob("*.py"))
    else:
        files = [Path(module.__file__)] if getattr(module, "__file__", None) else []
    return Plugin(name, name, _source_hash(files))


def _source_hash(files: Iterable[Path]) -> str:
    lines = (line for file in files for line in file.read_bytes().splitlines())
    return hashlib.sha256(b"\n".join(lines)).hexdigest()


def _run_user_code(source: str, run: Callable[..., Any]) -> Any:
    """Calls `run`, and turns any exception into an `InputError` that names the plugin's line."""
    try:
        return run()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.name == "<module>"]
        place = f" at {own[0].filename}, line {own[0].lineno}" if own else ""
        raise InputError(
            f"the plugin {source} failed to load{place}: {type(error).__name__}: {error}"
        ) from error
