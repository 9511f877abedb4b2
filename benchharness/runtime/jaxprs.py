"""Searches a jaxpr."""

import jax.extend.core


def uses(jaxpr: jax.extend.core.Jaxpr, primitive: str) -> bool:
    """Whether `primitive` occurs in `jaxpr` or in any jaxpr nested in it."""
    for equation in jaxpr.eqns:
        nested = jax.extend.core.jaxprs_in_params(equation.params)
        if equation.primitive.name == primitive or any(uses(inner, primitive) for inner in nested):
            return True
    return False
