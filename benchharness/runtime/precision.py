"""Keeps the long sums of a 16-bit model in float32.

A sum adds its terms into an array of the operand's type, and in bfloat16 it stops growing after
about 256 equal terms. Most such sums are hidden in gradients: that of a lookup is a scatter-add,
and that of a broadcast, as of a bias over all tokens, is a reduction.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun

from benchharness.params.paths import Tree
from benchharness.params.tracing.scans import carried_operands

_LONG_SCAN = 32
_16_BIT_TYPES = (jnp.bfloat16, jnp.float16)
_SUMMING = ("cumsum", "gather", "reduce_sum", "scatter-add", "scatter_add", "tile")
_BROADCASTING = ("add", "div", "max", "min", "mul", "sub")
# Their bodies are typed for one device's shard or one block, and a replacement would not be.
_OPAQUE = ("pallas_call", "shard_map")


def with_sums_in_float32(function: Callable[[], Tree]) -> Tree:
    """`function()`, with each sum in it or in its gradient done in float32 and rounded once."""
    traced, results = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(results), jaxpr_as_fun(_rewritten(traced))())


def _rewritten(value: Any) -> Any:
    """A jaxpr, or a parameter of an equation, which may hold more of them."""
    if isinstance(value, Jaxpr):
        equations = list(map(_rewritten_equation, value.eqns))
        return value if _are_same(equations, value.eqns) else value.replace(eqns=equations)
    if isinstance(value, ClosedJaxpr):
        jaxpr = _rewritten(value.jaxpr)
        return value if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
    if type(value) is tuple and not _are_same(items := tuple(map(_rewritten, value)), value):
        return items
    return value


def _rewritten_equation(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name in _OPAQUE:
        return equation
    params = {name: _rewritten(value) for name, value in equation.params.items()}
    if not _are_same(params.values(), equation.params.values()):
        equation = equation.replace(params=params)
    replacement = _upcast_sum(equation) or _upcast_scan(equation)
    if not replacement:
        return equation
    shapes = [jax.ShapeDtypeStruct(*_type(variable)) for variable in equation.invars]
    [call] = jax.make_jaxpr(jax.jit(replacement))(*shapes).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _upcast_scan(equation: JaxprEqn) -> Callable[..., Tree] | None:
    """The gradient of what all iterations share, such as a recurrent kernel, is a sum over them."""
    params = equation.params
    if equation.primitive.name != "scan" or params["length"] < _LONG_SCAN or equation.effects:
        return None
    carried = carried_operands(equation)
    start, end = carried.start, carried.stop
    dtypes = [_type(variable)[1] for variable in equation.invars[:start]]
    if not any(dtype in _16_BIT_TYPES for dtype in dtypes):
        return None

    def widened(*operands: jax.Array) -> Tree:
        wide = [x.astype(jnp.float32) if x.dtype in _16_BIT_TYPES else x for x in operands[:start]]

        def body(carry: Tree, slices: Tree) -> Tree:
            shared = (x if x.dtype == d else x.astype(d) for x, d in zip(wide, dtypes, strict=True))
            results = jaxpr_as_fun(params["jaxpr"])(*shared, *carry, *slices)
            return tuple(results[: len(carry)]), results[len(carry) :]

        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        return jax.lax.scan(body, operands[start:end], operands[end:], **options)

    return widened


def _upcast_sum(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    name, params = equation.primitive.name, equation.params
    if name not in (*_SUMMING, *_BROADCASTING, "broadcast_in_dim"):
        return None
    shape, dtype = _type(equation.outvars[0])
    shapes = [_type(v)[0] for v in equation.invars if not isinstance(v, Literal)]
    if dtype not in _16_BIT_TYPES or not shapes:
        return None

    def widened(*operands: jax.Array) -> jax.Array:
        wide = [x.astype(jnp.float32) if x.dtype == dtype else x for x in operands]
        if not name.startswith("scatter"):
            return equation.primitive.bind(*wide, **params).astype(dtype)
        options = {key: params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
        operand, indices, terms = wide
        numbers = params["dimension_numbers"]
        return jax.lax.scatter_add(operand, indices, terms, numbers, **options).astype(dtype)

    def broadcast_first(*operands: jax.Array) -> jax.Array:
        full = (
            x if x.shape == shape else jnp.broadcast_to(x.astype(jnp.float32), shape).astype(dtype)
            for x in operands
        )
        return equation.primitive.bind(*full, **params)

    if name in _BROADCASTING:
        return broadcast_first if any(own != shape for own in shapes) else None
    return widened if name in _SUMMING or math.prod(shapes[0]) < math.prod(shape) else None


def _type(variable: Any) -> tuple[tuple[int, ...], Any]:
    return variable.aval.shape, variable.aval.dtype


def _are_same(new: Any, old: Any) -> bool:
    return all(one is other for one, other in zip(new, old, strict=True))
