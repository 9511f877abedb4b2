"""`remat: layer`: finds the blocks of a Linen model, and recomputes each in the backward pass."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import flax.linen as nn
import jax

from benchharness.errors import InputError
from benchharness.params.paths import Tree, by_path

_Path = tuple[str, ...]


class Block(NamedTuple):
    path: _Path
    method: str


@dataclasses.dataclass(frozen=True)
class _Call:
    """`reached` has the paths of the modules that were called meanwhile."""

    block: Block
    kind: type
    keeps_rank: bool
    reached: frozenset[_Path]


def find_blocks(init: Callable[[], Tree]) -> frozenset[Block]:
    """The outermost submodules that have layers and repeat. `init` returns the parameters.

    Failing that, the methods that do. If nothing repeats, as in a model of depth 1, a block is a
    submodule that has layers and keeps the rank of its input.
    """
    calls = _calls_with_layers(init)
    of_modules = [call for call in calls if call.block.method == "__call__" and call.block.path]
    chosen = _repeated(of_modules) or _repeated(calls) or [c for c in of_modules if c.keeps_rank]
    if not chosen:
        raise InputError(
            "remat is layer, but the model has no blocks to recompute. A block is a Linen "
            "submodule or method that has layers of its own, and is used several times. Group the "
            "layers into blocks, or set remat to none."
        )
    inner = {path for call in chosen for path in call.reached - {call.block.path}}
    return frozenset(call.block for call in chosen if call.block.path not in inner)


def recomputing(blocks: Collection[Block]) -> contextlib.AbstractContextManager:
    """In a model that is applied inside, the blocks keep only their inputs for the gradient."""
    is_inside = False

    def intercept(method: Callable, args: Any, kwargs: Any, context: Any) -> Any:
        nonlocal is_inside
        module, name = context.module, context.method_name
        if is_inside or module.scope is None or (module.path, name) not in blocks:
            return method(*args, **kwargs)
        is_inside = True
        try:
            # The arguments are closed over, so those that are no arrays, as `train`, stay static.
            return nn.remat(lambda copy: getattr(copy, name)(*args, **kwargs))(module)
        finally:
            is_inside = False

    return nn.intercept_methods(intercept) if blocks else contextlib.nullcontext()


def _calls_with_layers(init: Callable[[], Tree]) -> list[_Call]:
    calls: list[_Call] = []

    def record(method: Callable, args: Any, kwargs: Any, context: Any) -> Any:
        start, module = len(calls), context.module
        result = method(*args, **kwargs)
        if module.scope is not None and (rank := _first_rank(result)) is not None:
            reached = frozenset(call.block.path for call in calls[start:])
            block = Block(module.path, context.method_name)
            calls.append(_Call(block, type(module), rank == _first_rank(args), reached))
        return result

    with nn.intercept_methods(record):
        tensors = by_path(jax.eval_shape(lambda: nn.meta.unbox(init())))
    matrices: collections.Counter[_Path] = collections.Counter(
        tuple(path.split("/")[1:-1]) for path, tensor in tensors.items() if tensor.ndim > 1
    )

    def has_layers(call: _Call) -> bool:
        """A matrix in a module that it calls, or several of its own."""
        # Under a scan, a bias has two axes too.
        if issubclass(call.kind, nn.Dense | nn.DenseGeneral | nn.Conv):
            return False
        has_own = call.block.method == "__call__" and matrices[call.block.path] > 1
        return has_own or any(matrices[path] for path in call.reached - {call.block.path})

    return list(filter(has_layers, calls))


def _repeated(calls: list[_Call]) -> list[_Call]:
    counts = collections.Counter((call.kind, call.block.method) for call in calls)
    return [call for call in calls if counts[call.kind, call.block.method] > 1]


def _first_rank(tree: Tree) -> int | None:
    return next((x.ndim for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)), None)
