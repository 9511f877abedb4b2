"""The optimizer interface: optax's `init` and `update`, and optional methods."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from benchharness.params.paths import Tree

EvalParams = Callable[[optax.OptState, Tree], Tree]
Preconditioner = Callable[[optax.OptState, Tree, Tree], Tree]


class Optimizer(optax.GradientTransformationExtraArgs):
    """An optax transformation with optional attributes.

    Attributes:
        eval_params: `(state, params) -> params` to evaluate, if they differ from the trained ones.
        precondition: `(state, params, vector) -> P^(-1/2) vector`, with P the symmetric matrix for
            which the optimizer's step is `-learning_rate P^(-1) momentum`.
        group_names: `(params) -> {path: name}`, if tensors follow different update rules.
    """

    eval_params: EvalParams | None = None
    precondition: Preconditioner | None = None
    group_names: Callable[[Tree], dict[str, str]] | None = None


def as_optimizer(
    transformation: optax.GradientTransformation,
    *,
    eval_params: EvalParams | None = None,
    precondition: Preconditioner | None = None,
) -> Optimizer:
    """Wraps `transformation`, keeping its own optional methods unless others are given."""
    optimizer = Optimizer(*optax.with_extra_args_support(transformation))
    optimizer.eval_params = eval_params or getattr(transformation, "eval_params", None)
    optimizer.precondition = precondition or getattr(transformation, "precondition", None)
    return optimizer


def is_off(value: Any) -> bool:
    """Whether an hparam is None or 0. Those are never traced, so Python may branch on this."""
    return not isinstance(value, jax.Array) and not value
