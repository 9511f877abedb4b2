"""Prepares a Python process of a trial. It imports no library before the script does."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, Callable  # noqa: UP035

from . import seeds, stand_in
from .channel import INSTRUCTIONS, VARIABLE, Channel

_Change = Callable[[ModuleType], None]


def begin() -> None:
    folder = Path(os.environ.get(VARIABLE, os.devnull))
    if not (folder / INSTRUCTIONS).is_file():
        return
    channel = Channel(folder)
    sys.meta_path.append(stand_in.Finder())
    changes: list[tuple[str, _Change]] = []
    if channel.instructions["shifts_seeds"]:
        changes += seeds.changes(channel.instructions["seed"])
    if channel.instructions["mode"] != "plain":
        changes.append(("torch", functools.partial(_take_over, channel)))
    for name, change in changes:
        if name in sys.modules:
            change(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport([each for each in changes if each[0] not in sys.modules]))


def _take_over(channel: Channel, torch: ModuleType) -> None:
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    if sys.version_info < (3, 10) or release < (2, 6):
        found = f"{sys.executable} is Python {sys.version.split()[0]} with {torch.__version__}"
        channel.end("refused", f"the swap needs Python 3.10 and PyTorch 2.6 or later, but {found}.")
    from .interception import Interceptor

    Interceptor(channel).install()


class _AfterImport:
    """Changes a module once it has run, and before the script can take a name from it."""

    def __init__(self, changes: list[tuple[str, _Change]]) -> None:
        self._changes, self._names = changes, {name for name, _ in changes}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        self._names.remove(name)  # So that the other finders are asked.
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._names.add(name)
        if spec and spec.loader:
            changes = [change for own, change in self._changes if own == name]
            spec.loader = _Loader(spec.loader, changes)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, changes: list[_Change]) -> None:
        self._loader, self._changes = loader, changes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for change in self._changes:
            change(module)
