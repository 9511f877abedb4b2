"""Questions about a traced program."""

import jax.extend.core


def uses(jaxpr: jax.extend.core.Jaxpr, primitive: str) -> bool:
    return any(
        equation.primitive.name == primitive
        or any(
            uses(inner, primitive) for inner in jax.extend.core.jaxprs_in_params(equation.params)
        )
        for equation in jaxpr.eqns
    )
