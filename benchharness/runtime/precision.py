"""Keeps the long sums of a 16-bit model in float32.

The gradient of a lookup, like `segment_sum`, adds one term at a time into an array of the operand's
type. In bfloat16 such a sum stops growing after about 256 equal terms.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

from benchharness import legacy
from benchharness.params.paths import Tree

_SUMMING = ("gather", "scatter-add", "scatter_add")
_HALVES = (jnp.bfloat16, jnp.float16)


def with_sums_in_float32(function: Callable[[], Tree]) -> Tree:
    """`function()`, with each 16-bit gather and scatter-add done in float32 and rounded once."""
    traced, results = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(results), jaxpr_as_fun(_rewritten(traced))())


def _rewritten(value: Any) -> Any:
    """A jaxpr, or a parameter of an equation, which may hold more of them."""
    if isinstance(value, Jaxpr):
        equations = list(map(_rewritten_equation, value.eqns))
        is_same = all(new is old for new, old in zip(equations, value.eqns, strict=True))
        return value if is_same else value.replace(eqns=equations)
    if isinstance(value, ClosedJaxpr):
        return (
            value if (new := _rewritten(value.jaxpr)) is value.jaxpr else value.replace(jaxpr=new)
        )
    if type(value) is tuple and (items := tuple(map(_rewritten, value))):
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    return value


def _rewritten_equation(equation: JaxprEqn) -> JaxprEqn:
    operands: list[Any] = [variable.aval for variable in equation.invars]
    if equation.primitive.name in _SUMMING and operands[0].dtype in _HALVES:
        if legacy.keeps("lookups and segment sums add up in 16 bits, which spoils gradients"):
            return equation
        [call] = jax.make_jaxpr(jax.jit(_in_float32(equation)))(*operands).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)
    params = {name: _rewritten(value) for name, value in equation.params.items()}
    is_same = all(params[name] is value for name, value in equation.params.items())
    return equation if is_same else equation.replace(params=params)


def _in_float32(equation: JaxprEqn) -> Callable[..., jax.Array]:
    params = equation.params
    options = {name: params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}

    def in_float32(operand: jax.Array, indices: jax.Array, *updates: jax.Array) -> jax.Array:
        wide, numbers = operand.astype(jnp.float32), params["dimension_numbers"]
        if updates:
            terms = updates[0].astype(jnp.float32)
            result = jax.lax.scatter_add(wide, indices, terms, numbers, **options)
        else:
            sizes, fill = params["slice_sizes"], params["fill_value"]
            result = jax.lax.gather(wide, indices, numbers, sizes, fill_value=fill, **options)
        return result.astype(operand.dtype)

    return in_float32
