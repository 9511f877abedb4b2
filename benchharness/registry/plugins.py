"""Loads users' components from files, modules and entry points."""

import contextlib
import contextvars
import dataclasses
import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from benchharness.errors import InputError
from benchharness.formats.documents import PathLike
from benchharness.formats.locations import refuse_url
from benchharness.registry.imports import imported_names, own_modules

ENTRY_POINT_GROUP = "benchharness.plugins"
_SUBMISSIONS = "benchharness.bridges.algoperf.loading"
"""Registers an AlgoPerf submission, which does not register itself."""


@dataclasses.dataclass(frozen=True)
class OwnModule:
    """One of the user's modules, as it was when a plugin imported it."""

    name: str
    path: Path
    source_hash: str

    def has_changed(self) -> bool:
        return not self.path.is_file() or _source_hash([self.path]) != self.source_hash


@dataclasses.dataclass(frozen=True)
class Plugin:
    name: str
    module_name: str
    source_hash: str
    imports: tuple[OwnModule, ...]


@dataclasses.dataclass(frozen=True)
class SourceFile:
    """A file of the user's code, which Python finds at `import_path` from beside `plugin_file`.

    For a plugin that is named as a module, the path is from the working directory instead.
    """

    plugin_file: Path | None
    import_path: Path
    content: bytes


_loaded: dict[str, Plugin] = {}
_in_memory: set[tuple[OwnModule, ...]] = set()
"""The `imports` of each plugin whose modules are still in `sys.modules`."""
_plugin_folders: set[str] = set()
_sources: set[str] = set()
_entry_points_loaded = False
_running: contextvars.ContextVar[str] = contextvars.ContextVar("running")


def load_plugins(sources: Iterable[PathLike]) -> list[Plugin]:
    """Imports each `.py` file or module. It runs again if it or what it imports has changed."""
    return [_load(str(source)) for source in sources]


def source_files(sources: Iterable[str]) -> Iterator[SourceFile]:
    """The plugins' own code, without that of installed packages."""
    for source in sources:
        plugin, file = _load(source), Path(source).expanduser() if is_file(source) else None
        modules = {module.name: module.path for module in plugin.imports}
        if file:
            yield SourceFile(file, Path(file.name), file.read_bytes())
        else:
            package = source.partition(".")[0]
            modules |= own_modules(n for n in [*sys.modules] if n.partition(".")[0] == package)
        for name, path in modules.items():
            depth = name.count(".") + 1 + (path.name == "__init__.py")
            yield SourceFile(file, Path(*path.parts[-depth:]), path.read_bytes())


def load_missing_plugins(sources: Iterable[str]) -> None:
    """Keeps the code of those already loaded, so that an edit does not reach a running study."""
    load_plugins([source for source in sources if source not in _sources])


def loaded_file(name: str) -> types.ModuleType | None:
    """The plugin whose path ends with `name`; of several, the one last loaded."""
    parts = Path(name).parts
    modules = (sys.modules.get(module_name) for module_name in reversed(_loaded))
    files = ((module, Path(getattr(module, "__file__", None) or "")) for module in modules)
    return next((module for module, file in files if file.parts[-len(parts) :] == parts), None)


def running_file() -> str | None:
    """The module name of the plugin file that is being loaded."""
    return _running.get(None)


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
    """The loaded plugins that define any of `functions`, or else import the module that does."""
    found = []
    for function in functions:
        module = getattr(function, "__module__", "")
        defining = [p for p in _loaded.values() if f"{module}.".startswith(f"{p.module_name}.")]
        # By file, since plugins in two folders may each have a module of this name.
        scope = getattr(inspect.unwrap(function), "__globals__", {})
        file = scope.get("__file__") or getattr(sys.modules.get(module), "__file__", None)
        path = Path(file).resolve() if file else None
        found += defining or [p for p in _loaded.values() if any(m.path == path for m in p.imports)]
    return found


def plugins_named(module_names: Iterable[str | None]) -> list[Plugin]:
    return [_loaded[name] for name in module_names if name in _loaded]


def _load(source: str) -> Plugin:
    refuse_url(source, "the plugin")
    # `python -m` searches the working directory, so the installed command must too.
    if "" not in sys.path:
        sys.path.append("")
    _forget(OwnModule.has_changed)
    file = Path(source).expanduser() if is_file(source) else None
    submissions = importlib.import_module(_SUBMISSIONS)
    submissions.before_plugin(file)
    plugin = _load_file(file) if file else _load_module(source)
    _loaded.pop(plugin.module_name, None)  # It goes last.
    _loaded[plugin.module_name] = plugin
    _sources.add(source)
    submissions.after_plugin(sys.modules[plugin.module_name])
    return plugin


def _load_file(path: Path) -> Plugin:
    if not path.is_file():
        raise InputError(f"the plugin file {path} does not exist.")
    path = path.resolve()
    # A unique module name, so that a plugin called `optax.py` does not shadow optax.
    module_name = f"benchharness_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    source, source_hash, known = path.read_bytes(), _source_hash([path]), _loaded.get(module_name)
    if known and known.source_hash == source_hash and _is_current(known):
        return known
    _search_beside(path)
    module = sys.modules[module_name] = types.ModuleType(module_name)
    module.__file__ = str(path)
    before = set(sys.modules)
    token = _running.set(module_name)
    try:
        _run_user_code(str(path), lambda: exec(compile(source, path, "exec"), vars(module)))
    finally:
        _running.reset(token)
    imports = _record_imports([*imported_names(source), *(sys.modules.keys() - before)])
    return Plugin(path.stem, module_name, source_hash, imports)


def _load_module(name: str) -> Plugin:
    known, before = _loaded.get(name), set(sys.modules)
    module = _run_user_code(name, lambda: importlib.import_module(name))
    if hasattr(module, "__path__"):
        files = sorted(file for folder in module.__path__ for file in Path(folder).rglob("*.py"))
    else:
        files = [Path(module.__file__)] if getattr(module, "__file__", None) else []
    if known and name in before and _is_current(known):
        imports = known.imports
    else:
        imports = _record_imports([name, *(sys.modules.keys() - before)], name.partition(".")[0])
    return Plugin(name, name, _source_hash(files), imports)


def _is_current(plugin: Plugin) -> bool:
    return not any(module.has_changed() for module in plugin.imports)


def _record_imports(names: Iterable[str], own_package: str = "") -> tuple[OwnModule, ...]:
    files = sorted(own_modules(names, own_package).items())
    imports = tuple(OwnModule(name, path, _source_hash([path])) for name, path in files)
    _in_memory.add(imports)
    return imports


def _search_beside(plugin: Path) -> None:
    """Searches the plugin's folder after the libraries, and before other plugins' folders."""
    folder = str(plugin.parent)
    if folder in _plugin_folders or folder not in sys.path:
        others = _plugin_folders - {folder}
        _plugin_folders.add(folder)
        usual = [entry for entry in sys.path if entry not in _plugin_folders]
        sys.path[:] = [*usual, folder, *(entry for entry in sys.path if entry in others)]
    importlib.invalidate_caches()
    beside = {entry.name.removesuffix(".py") for entry in plugin.parent.iterdir()}

    def belongs_to_another_plugin(module: OwnModule) -> bool:
        package = module.name.partition(".")[0]
        depth = module.name.count(".") + (module.path.name == "__init__.py")
        roots = {str(root) for root in module.path.parents[depth : depth + 1]}
        return package in beside and folder not in roots and bool(roots & _plugin_folders)

    _forget(belongs_to_another_plugin)


def _forget(is_wrong: Callable[[OwnModule], bool]) -> None:
    """Makes Python import anew all the modules of each plugin that has a wrong one."""
    for imports in [imports for imports in _in_memory if any(map(is_wrong, imports))]:
        _in_memory.remove(imports)
        importlib.invalidate_caches()
        # Whole packages, which hold their submodules as attributes.
        packages = {module.name.partition(".")[0] for module in imports}
        for name in [name for name in list(sys.modules) if name.partition(".")[0] in packages]:
            del sys.modules[name]
        for module in imports:
            # Python trusts its bytecode after an edit of the same size within the same second.
            with contextlib.suppress(OSError):
                Path(importlib.util.cache_from_source(str(module.path))).unlink()


def _source_hash(files: Iterable[Path]) -> str:
    lines = (line for file in files for line in file.read_bytes().splitlines())
    return hashlib.sha256(b"\n".join(lines)).hexdigest()


def _run_user_code(source: str, run: Callable[..., Any]) -> Any:
    """Calls `run`, and turns any exception into an `InputError` that names the plugin's line."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for results.
            return run()
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.name == "<module>"]
        place = f" at {own[0].filename}, line {own[0].lineno}" if own else ""
        raise InputError(
            f"the plugin {source} failed to load{place}: {type(error).__name__}: {error}"
        ) from error
