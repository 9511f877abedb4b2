"""Refuses an optimizer that would be another algorithm, since a part of it is never reached."""

import dis
import inspect
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .driver import is_context
from .failures import Refusal
from .finding import code_objects
from .rehearsal import Rehearsal
from .survey import is_foreign, named_globals

_ALWAYS_CALLED = ("__init__", "step", "add_param_group", "train", "eval")
_COMMON_NAMES = {*dir(dict), *dir(list), *dir(torch.Tensor)}
_Function = types.FunctionType


def check_wiring(rehearsal: Rehearsal) -> None:
    """The rehearsal should have taken a step, and is of no use afterwards."""
    driver = rehearsal.driver
    inner = (value for one in driver.optimizers for value in getattr(one, "__dict__", {}).values())
    optimizers = [*driver.optimizers, *(v for v in inner if isinstance(v, torch.optim.Optimizer))]
    methods = [method for one in optimizers for method in _methods(type(one))]
    called = {*_ALWAYS_CALLED, *(call.method for call in driver.recipe.calls)}
    reached = _reached(methods, called, _functions(driver.recipe.builder))
    _check_group_keys(rehearsal, optimizers, reached & {function for _, function in methods})
    uncalled = [
        name
        for optimizer in optimizers
        for name, function in dict(reversed(list(_methods(type(optimizer))))).items()
        if function not in reached and _is_for_the_loop(optimizer, name)
        if _changes_state(rehearsal, getattr(optimizer, name), function)
    ]
    if uncalled:
        raise Refusal(
            f"nothing calls {' or '.join(f'{name}()' for name in uncalled)} of "
            f"{driver.recipe.name}, which changes its state, so another algorithm may run under "
            "its name. Say how its training loop goes, as in opt_hparams.calls: "
            f"[{{method: step}}, {{method: {uncalled[0]}, every: 10, gradient: fresh}}]. "
            "`every: 0` says that a method is not needed."
        )


def _check_group_keys(
    rehearsal: Rehearsal, optimizers: Sequence[Any], methods: set[_Function]
) -> None:
    recipe = rehearsal.driver.recipe
    if recipe.group_hparams:
        known = rehearsal.survey().words.union(
            *(getattr(one, "defaults", ()) for one in optimizers)
        )
        if unread := sorted(recipe.group_hparams.keys() - known):
            raise Refusal(f"{recipe.name} never reads opt_hparams.group_hparams.{unread[0]}.")
        return
    present = {key for one in optimizers for group in one.param_groups for key in group}
    stored = {key for method in methods for key in _group_keys(method, "STORE_SUBSCR")}
    for method in methods:
        # Of several, as with `betas` and `momentum`, a group needs only one.
        if (sought := _group_keys(method, "CONTAINS_OP") - stored) and not sought & present:
            raise Refusal(
                f"{recipe.name} looks for {min(sought)!r} in its parameter groups and none has it, "
                f"so another algorithm may run under its name. Set opt_hparams.group_hparams."
                f"{min(sought)}, to null if it is not needed. opt_hparams.only_roles chooses the "
                "tensors of those groups."
            )


def _group_keys(function: _Function, operation: str) -> set[str]:
    """Those in `"key" in group`, or in `group["key"] = ...`."""
    found, code = set(), _instructions(function)
    for *operands, last in zip(code, code[1:], code[2:], strict=False):
        key, group = operands if operation == "CONTAINS_OP" else operands[::-1]
        is_group = "group" in str(group.argval) and group.opname != "LOAD_CONST"
        if last.opname == operation and is_group and key.opname == "LOAD_CONST":
            found.add(str(key.argval))
    return found


def _methods(cls: type) -> Iterator[tuple[str, _Function]]:
    for base in cls.__mro__:
        for name, member in vars(base).items() if is_foreign(base.__module__) else ():
            yield from ((name, function) for function in _functions(member))


def _functions(member: Any) -> list[_Function]:
    """The function under any decorators, if there is one."""
    for holder in ("fget", "func", "__func__"):
        member = getattr(member, holder, member) if not isinstance(member, type) else member
    member = inspect.unwrap(member) if callable(member) else member
    return [member] if isinstance(member, _Function) and is_foreign(member.__module__) else []


def _reached(
    methods: Sequence[tuple[str, _Function]], names: set[str], start: list[_Function]
) -> set[_Function]:
    """What `start` and the methods with `names` may call, directly or not."""
    reached: set[_Function] = set()
    pending = start + [function for name, function in methods if name in names]
    while pending:
        if (function := pending.pop()) in reached:
            continue
        reached.add(function)
        mentioned = set(_mentions(function))
        pending += [method for name, method in methods if name in mentioned]
        cells = [c.cell_contents for c in function.__closure__ or () if c != types.CellType()]
        helpers = filter(inspect.isfunction, [*named_globals(function), *cells])
        pending += [found for helper in helpers for found in _functions(helper)]
    return reached


def _mentions(function: _Function) -> Iterator[str]:
    for before, instruction in itertools.pairwise(_instructions(function)):
        name, is_attribute = instruction.argval, instruction.opname.endswith(("ATTR", "METHOD"))
        # `defaults.update` is no call of the optimizer's `update`.
        if is_attribute and (name not in _COMMON_NAMES or "self" in str(before.argval)):
            yield name


def _instructions(function: _Function) -> list[dis.Instruction]:
    every = (one for code in code_objects(function.__code__) for one in dis.get_instructions(code))
    return [one for one in every if one.opname != "EXTENDED_ARG"]


def _is_for_the_loop(optimizer: Any, name: str) -> bool:
    is_method = inspect.isfunction(inspect.getattr_static(optimizer, name))
    return is_method and not name.startswith("_") and not hasattr(torch.optim.Optimizer, name)


def _changes_state(rehearsal: Rehearsal, method: Any, function: _Function) -> bool:
    rehearsal.backward()
    before = rehearsal.survey()
    try:
        method().__enter__() if is_context(method) else method()
    except Exception:  # It needs arguments, or another call first. Its code must tell.
        return any(map(_writes, _instructions(function))) or is_context(method)
    after = rehearsal.survey()
    is_steady = after.outside == rehearsal.survey().outside
    return before.inside != after.inside or (is_steady and before.outside != after.outside)


def _writes(instruction: dis.Instruction) -> bool:
    name, is_attribute = str(instruction.argval), instruction.opname.endswith(("ATTR", "METHOD"))
    is_in_place = (name.endswith("_") and not name.endswith("__")) or name in ("append", "update")
    return instruction.opname in ("STORE_ATTR", "STORE_SUBSCR") or (is_attribute and is_in_place)
