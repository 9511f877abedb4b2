"""`embedding_lr_ratio` and `head_lr_ratio`, applied around one instance of any optimizer.

Parameter groups would run a copy of the optimizer for each rate, which splits any norm or sum that
it takes over all tensors. A ratio is also an argument of the step, so it compiles nothing anew.
"""

from collections.abc import Mapping
from typing import Any

import jax
import optax

from benchharness.errors import InputError
from benchharness.hyperparameters.schema import RATE_RATIOS, TrainingHparams
from benchharness.optimizers.core.extra_args import for_part
from benchharness.optimizers.core.protocol import Optimizer, as_optimizer
from benchharness.params.paths import Tree, map_with_path
from benchharness.params.roles import Roles

Ratios = Mapping[str, Any]


def rate_ratios(training: TrainingHparams, roles: Roles) -> Ratios:
    """By path, for the tensors whose role has a ratio that is traced, or is not 1."""
    by_role = {role: getattr(training, key) for role, key in RATE_RATIOS.items()}
    ratios = {path: by_role.get(tensor.role) for path, tensor in roles.items()}
    return {at: r for at, r in ratios.items() if isinstance(r, jax.Array) or r not in (None, 1)}


def check_ratios(training: TrainingHparams, roles: Roles) -> None:
    for role, key in RATE_RATIOS.items():
        is_set = getattr(training, key) not in (None, 1)
        if is_set and all(tensor.role != role for tensor in roles.values()):
            raise InputError(
                f"{key} is set, but no tensor has the role {role}. (benchharness params lists the "
                "roles)"
            )


def with_rate_ratios(inner: Optimizer, ratios: Ratios) -> Optimizer:
    """Multiplies the update of each tensor in `ratios`.

    An optimizer that keeps a copy of the parameters, as a schedule-free one does, would then lose
    track of them. So it is shown those tensors divided by their ratios.
    """
    if not ratios:
        return inner

    def times(tree: Tree, root: bool = False) -> Tree:
        def scale(path: str, x: jax.Array) -> jax.Array:
            return (ratios[path] ** 0.5 if root else ratios[path]) * x if path in ratios else x

        return map_with_path(scale, tree)

    def divided(params: Tree) -> Tree:
        return map_with_path(lambda at, x: x / ratios[at] if at in ratios else x, params)

    def init(params: Tree) -> optax.OptState:
        return inner.init(divided(params) if _keeps_params(inner, params) else params)

    def update(grads: Tree, state: optax.OptState, params: Tree = None, **extra: Tree) -> Tree:
        if _keeps_params(inner, params):
            params, extra = divided(params), for_part(extra, lambda grads: grads, times)
        updates, state = inner.update(grads, state, params, **extra)
        return times(updates), state

    def eval_params(state: optax.OptState, params: Tree) -> Tree:
        assert inner.eval_params
        if _keeps_params(inner, params):
            return times(inner.eval_params(state, divided(params)))
        return inner.eval_params(state, params)

    def precondition(state: optax.OptState, params: Tree, vector: Tree) -> Tree:
        assert inner.precondition
        return times(inner.precondition(state, params, vector), root=True)

    return as_optimizer(
        Optimizer(init, update),
        eval_params=inner.eval_params and eval_params,
        precondition=inner.precondition and precondition,
    )


def _keeps_params(optimizer: Optimizer, params: Tree) -> bool:
    """Whether its first state depends on the parameters' values, and not only on their shapes."""
    jaxpr = jax.make_jaxpr(optimizer.init)(params).jaxpr
    used = [*jaxpr.outvars, *(operand for equation in jaxpr.eqns for operand in equation.invars)]
    return not {*map(id, jaxpr.invars)}.isdisjoint(map(id, used))
