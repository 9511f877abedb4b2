"""Optax's extra arguments of `update`, for line searches, Hessian estimates and the like."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax

from benchharness.errors import InputError
from benchharness.params.paths import Tree

ExtraArgs = dict[str, Any]


class ExtraPasses(NamedTuple):
    """In an optimizer's state: its passes through the model so far, where their number varies."""

    forward: jax.Array
    backward: jax.Array
    steps: jax.Array


def extra_args(
    value: jax.Array,
    grad: Tree,
    objective: Callable[[Tree], jax.Array],
    gradient: Callable[[Tree], Tree] | None = None,
) -> ExtraArgs:
    """A function that the optimizer does not call adds nothing to the compiled step."""
    at = gradient or jax.grad(objective)
    return {
        "value": value,
        "grad": grad,
        "value_fn": objective,
        "obj_fn": objective,
        "grad_fn": lambda params, index=0: at(params),  # `contrib.sam` passes its inner step.
    }


def refusing(extra: ExtraArgs, names: tuple[str, ...], reason: str) -> ExtraArgs:
    """`extra`, in which a call of one of the functions `names` raises an `InputError`."""

    def refusal(name: str) -> Callable[..., NoReturn]:
        def refuse(params: Tree, index: int = 0) -> NoReturn:
            raise InputError(f"the optimizer calls {name}, which does not work with {reason}")

        return refuse

    return extra | {name: refusal(name) for name in names if name in extra}


def for_part(
    extra: ExtraArgs, part_of: Callable[[Tree], Tree], completed: Callable[[Tree], Tree]
) -> ExtraArgs:
    """`extra` for an optimizer that sees only some of the tensors."""
    own = {
        "value_fn": lambda part: extra["value_fn"](completed(part)),
        "obj_fn": lambda part: extra["obj_fn"](completed(part)),
        "grad_fn": lambda part, index=0: part_of(extra["grad_fn"](completed(part), index)),
        "grad": part_of(extra.get("grad")),
    }
    return {name: own.get(name, given) for name, given in extra.items()}


def call_with_accepted(update: Callable[..., Tree], *arguments: Tree, **extra: Any) -> Tree:
    """Calls `update` without the extra arguments that it rejects.

    Optax asks transformations to ignore those that they do not need, but its own `sam` and line
    searches do not. A chain hides its members' signatures, so only their errors can tell.
    """

    def attempt(names: list[str]) -> Tree:
        # In a trace of its own, so that a failed attempt leaves nothing in the step.
        given = {name: extra[name] for name in names}
        return jax.jit(lambda: update(*arguments, **given), inline=True)()

    names = list(extra)
    while True:
        try:
            return attempt(names)
        except TypeError as error:
            message, failure = str(error), error
        quoted = [] if "missing" in message else re.findall(r"'(\w+)'", message)
        if not set(quoted) & set(names):
            break
        names = [name for name in names if name not in quoted]
    if "value" in names and len(names) > 1 and "not a valid JAX type" in message:
        return attempt(["value"])  # It hands all extra arguments to JAX, which takes no functions.
    raise failure
