"""Gives built-in optimizers the table of roles, also when a user's optimizer wraps them."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator

import optax

from benchharness.optimizers.core.protocol import Optimizer, as_optimizer
from benchharness.params.layers import restacked, unstacked
from benchharness.params.names import roles_for
from benchharness.params.paths import Tree
from benchharness.params.roles import Roles

_current: contextvars.ContextVar[Roles | None] = contextvars.ContextVar("roles", default=None)


@contextlib.contextmanager
def building_for(roles: Roles) -> Iterator[None]:
    token = _current.set(roles)
    try:
        yield
    finally:
        _current.reset(token)


def role_finder() -> Callable[[Tree], Roles]:
    """Call it while building an optimizer. A tree other than the traced model's goes by names."""
    return functools.partial(roles_for, traced=_current.get() or Roles())


def layer_by_layer(transformation: optax.GradientTransformation) -> Optimizer:
    """Shows `transformation` each layer of a stacked tensor as a tensor of its own."""
    inner, roles_of = as_optimizer(transformation), role_finder()

    def init(params: Tree) -> optax.OptState:
        return inner.init(unstacked(params, roles_of(params)))

    def update(grads: Tree, state: optax.OptState, params: Tree = None, **extra: Tree) -> Tree:
        roles = roles_of(grads)
        layers = unstacked(grads, roles), state, unstacked(params, roles)
        updates, state = inner.update(*layers, **extra)
        return restacked(updates, roles), state

    def precondition(state: optax.OptState, params: Tree, vector: Tree) -> Tree:
        assert inner.precondition
        roles = roles_of(vector)
        layers = unstacked(params, roles), unstacked(vector, roles)
        return restacked(inner.precondition(state, *layers), roles)

    return as_optimizer(Optimizer(init, update), precondition=inner.precondition and precondition)
