"""Finds the optimizer that a trial names, in the script's own environment."""

import contextlib
import dataclasses
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..standalone.failures import Refusal
from ..standalone.finding import is_builder, is_of_torch, optimizers_in
from ..standalone.recipe import Builder, Recipe, options_of
from . import built_in, stand_in
from .channel import only_for_jax

_OF_JAX = ("jax", "jax.numpy", "optax", "flax")


@dataclasses.dataclass(frozen=True)
class Chosen:
    name: str
    builder: Builder
    search: Any = None

    @property
    def is_built_in(self) -> bool:
        return self.builder in (built_in.adamw, built_in.muon)

    @property
    def is_plain(self) -> bool:
        """Whether it is known to use neither the loss nor random numbers."""
        return self.is_built_in or (
            is_of_torch(self.builder) and self.builder is not torch.optim.LBFGS
        )

    @property
    def options(self) -> dict[str, inspect.Parameter]:
        return options_of(self.builder)

    def recipe(self, hparams: Mapping[str, Any], is_fused: bool = False) -> Recipe:
        if self.is_built_in:
            return self.builder(is_fused, **hparams)
        return Recipe.from_hparams(self.builder, self.name, hparams)


def choose(name: str, file: str | None, member: str | None) -> Chosen:
    if file:
        return _in_file(name, Path(file), member)
    if name in ("adamw", "muon"):
        return Chosen(name, getattr(built_in, name))
    known = {f"torch.optim.{k}": v for k, v in vars(torch.optim).items() if is_builder(v)}
    if name not in known:
        raise Refusal(f"PyTorch {torch.__version__} has no {name}. It has {', '.join(known)}.")
    return Chosen(name, known[name])


def _in_file(name: str, file: Path, member: str | None) -> Chosen:
    module = types.ModuleType(f"benchharness_plugin_{len(sys.modules)}")
    module.__file__, sys.modules[module.__name__] = str(file), module
    stand_in.registered.clear()
    with _beside(file):
        try:
            exec(compile(file.read_bytes(), file, "exec"), vars(module))
        except ModuleNotFoundError as error:
            if error.name not in _OF_JAX:
                raise
            raise Refusal(only_for_jax(name)) from None
    found = dict(stand_in.registered) or {k: (v, None) for k, v in optimizers_in(module).items()}
    if member and member not in found and callable(vars(module).get(member)):
        return Chosen(name, vars(module)[member])
    if member in found or (not member and len(found) == 1):
        return Chosen(name, *found[member or next(iter(found))])
    if found:
        raise Refusal(f"{file} has {', '.join(found):.400}. Choose one, as {file}:NAME.")
    if any(getattr(value, "__name__", "") in _OF_JAX for value in vars(module).values()):
        raise Refusal(only_for_jax(name))
    raise Refusal(
        f"{file} has no subclass of torch.optim.Optimizer, and no function that builds one. If it "
        f"is called otherwise, name it as {file}:NAME."
    )


@contextlib.contextmanager
def _beside(file: Path) -> Iterator[None]:
    """The file finds its neighbours, and a registry that does not import JAX."""
    sys.path.append(str(file.parent))
    own = stand_in.modules()
    installed = {name: sys.modules[name] for name in own if name in sys.modules}
    sys.modules.update(own)
    try:
        yield
    finally:
        for name in own:
            del sys.modules[name]
        sys.modules.update(installed)
