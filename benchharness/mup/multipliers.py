"""Changes what chosen methods of a Linen model return, without changing the model's code."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax

Site = tuple[str, str]
"""A module's path, such as `/layers_0/mlp`, and the name of one of its methods."""


def mapping_outputs(
    change: Callable[[Site, jax.Array], jax.Array],
) -> contextlib.AbstractContextManager:
    """In a model that is applied inside, each method that returns one array returns `change`'s."""
    active: set[Site] = set()

    def intercept(method: Callable, args: Any, kwargs: Any, context: Any) -> Any:
        if context.module.scope is None:
            return method(*args, **kwargs)
        site = "/" + "/".join(context.module.path), context.method_name
        if site in active:  # A call of `super()`, or the inside of a lifted transformation.
            return method(*args, **kwargs)
        active.add(site)
        try:
            output = method(*args, **kwargs)
        finally:
            active.remove(site)
        return change(site, output) if isinstance(output, jax.Array) else output

    return nn.intercept_methods(intercept)


def multiplying(multipliers: Mapping[Site, float]) -> contextlib.AbstractContextManager:
    if not multipliers:
        return contextlib.nullcontext()
    return mapping_outputs(lambda site, x: multipliers[site] * x if site in multipliers else x)
