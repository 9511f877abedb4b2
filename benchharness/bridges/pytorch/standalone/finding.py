"""Recognizes optimizers and their options, without calling anything or importing PyTorch."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

RATE_NAMES = ("lr", "learning_rate")
MORE = "**"
"""The key of `**kwargs` in `options_of`."""

_TENSORS = ("params", "parameters", "named_parameters")


def is_torch_class(value: Any) -> bool:
    optim = sys.modules.get("torch.optim")
    return optim is not None and isinstance(value, type) and issubclass(value, optim.Optimizer)


def is_of_torch(value: Any) -> bool:
    return f"{getattr(value, '__module__', '')}.".startswith("torch.optim.")


def under_partials(value: Any) -> Any:
    return under_partials(value.func) if isinstance(value, functools.partial) else value


def is_builder(value: Any) -> bool:
    """A class, a partial of one, or a function of the parameters that mentions one."""
    if is_torch_class(value := under_partials(value)):
        return value is not sys.modules["torch.optim"].Optimizer
    if not takes_tensors(value):
        return False
    used = names_used(value.__code__)
    return "optim" in used or any(is_torch_class(value.__globals__.get(name)) for name in used)


def takes_tensors(value: Any) -> bool:
    is_function = inspect.isfunction(value)
    return is_function and next(iter(inspect.signature(value).parameters), "") in _TENSORS


def optimizers_in(
    module: types.ModuleType, is_optimizer: Callable[[Any], bool] = is_builder
) -> dict[str, Callable[..., Any]]:
    """Those that it defines, or else those that it imports."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    found = {name: value for name, value in public.items() if is_optimizer(value)}
    own = {
        name: value
        for name, value in found.items()
        if isinstance(value, functools.partial) or value.__module__ == module.__name__
    }
    # The first name of one that has several.
    return {
        name: value for value, name in {v: n for n, v in reversed((own or found).items())}.items()
    }


def code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


def names_used(code: types.CodeType) -> set[str]:
    return {name for each in code_objects(code) for name in (*each.co_names, each.co_name)}


def is_plain(value: Any) -> bool:
    """Whether JSON can hold it."""
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain(item) for key, item in value.items())
    if isinstance(value, float):
        return abs(value) < float("inf")
    return value is None or type(value) in (bool, int, str)
