"""`remat: layer`: finds the blocks of a Linen model, and recomputes each in the backward pass."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import flax.linen as nn
import jax

from benchharness.errors import InputError
from benchharness.params.paths import Tree, by_path

ModulePath = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class _Call:
    path: ModulePath
    kind: type
    keeps_shape: bool


def find_blocks(init: Callable[[], Tree]) -> frozenset[ModulePath]:
    """The outermost submodules that have layers and repeat. `init` returns the parameters.

    If none repeats, as in a model of depth 1, a block is one that returns its input's shape.
    """
    calls: list[_Call] = []

    def record(method: Callable, args: Any, kwargs: Any, context: Any) -> Any:
        result, module = method(*args, **kwargs), context.module
        if context.method_name == "__call__" and module.scope is not None and module.path:
            keeps_shape = _first_shape(args) == _first_shape(result)
            calls.append(_Call(module.path, type(module), keeps_shape))
        return result

    with nn.intercept_methods(record):
        tensors = by_path(jax.eval_shape(init))
    matrices = [tuple(path.split("/")[1:-1]) for path, w in tensors.items() if w.ndim > 1]

    def has_layers(call: _Call) -> bool:
        """A matrix in a submodule, or several of its own. Under a scan, a bias has two axes too."""
        inside = [owner for owner in matrices if _is_within(owner, call.path)]
        is_one_layer = issubclass(call.kind, nn.Dense | nn.DenseGeneral | nn.Conv)
        return not is_one_layer and inside not in ([], [call.path])

    candidates = list(filter(has_layers, calls))
    counts = collections.Counter(call.kind for call in candidates)
    paths = {call.path for call in candidates if counts[call.kind] > 1}
    paths = paths or {call.path for call in candidates if call.keeps_shape}
    if not paths:
        raise InputError(
            "remat is layer, but the model has no blocks to recompute. A block is a Linen "
            "submodule that has layers of its own, and whose class is used several times. Group "
            "the layers into blocks, or set remat to none."
        )
    return frozenset(p for p in paths if not any(_is_within(p, outer) for outer in paths - {p}))


def recomputing(blocks: Collection[ModulePath]) -> contextlib.AbstractContextManager:
    """In a model that is applied inside, the blocks keep only their inputs for the gradient."""
    entered: set[ModulePath] = set()

    def intercept(method: Callable, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        is_call = context.method_name == "__call__" and module.scope is not None
        if not is_call or module.path not in blocks or module.path in entered:
            return method(*args, **kwargs)
        entered.add(module.path)
        try:
            # The arguments are closed over, so those that are no arrays, as `train`, stay static.
            return nn.remat(lambda copy: copy(*args, **kwargs))(module)
        finally:
            entered.remove(module.path)

    return nn.intercept_methods(intercept) if blocks else contextlib.nullcontext()


def _is_within(path: ModulePath, outer: ModulePath) -> bool:
    return path[: len(outer)] == outer


def _first_shape(tree: Tree) -> tuple[int, ...] | None:
    return next((x.shape for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)), None)
