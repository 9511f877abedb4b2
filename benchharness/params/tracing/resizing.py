"""Tells a table that is interpolated to another size from a kernel with constant inputs.

Both are products with a constant. Only its values differ: weights that interpolate sum to 1.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from benchharness.params.tracing.values import Value
from benchharness.params.tracing.views import View, result_axes, shape_of


class Constant(tuple[View, ...]):
    """Like any constant it has no views, but its value can be computed on demand."""

    value: Callable[[], Any]

    @classmethod
    def of(cls, compute: Callable[[], Any]) -> Self:
        constant = cls()
        constant.value = functools.cache(compute)
        return constant


def constant_results(equation: JaxprEqn, operands: Sequence[Any]) -> list[Value]:
    """For operands that are all of the class `Constant`."""
    primitive = equation.primitive
    if primitive.name == "sharding_constraint":
        return list(operands)

    def compute(number: int) -> Any:
        with jax.ensure_compile_time_eval():
            results = primitive.bind(*(operand.value() for operand in operands), **equation.params)
        return results[number] if primitive.multiple_results else results

    return [Constant.of(functools.partial(compute, i)) for i in range(len(equation.outvars))]


def resized(equation: JaxprEqn, operands: Sequence[Value]) -> tuple[View, ...]:
    """The views in the result of a `dot_general`, if it interpolates the rows of parameters."""
    side = int(isinstance(operands[0], Constant))
    views, weights = operands[side], operands[1 - side]
    if not (isinstance(views, tuple) and views and isinstance(weights, Constant)):
        return ()
    summed = equation.params["dimension_numbers"][0]
    if not summed[side] or not np.allclose(
        np.asarray(weights.value(), float).sum(tuple(summed[1 - side])), 1, atol=0.02
    ):
        return ()
    shape, sources = shape_of(equation.outvars[0]), result_axes(equation, side)

    def interpolated(view: View) -> View:
        rows = tuple(piece for axis in summed[side] for piece in view.dims[axis])
        dims = tuple(
            view.dims[axis] if axis is not None else rows if size > 1 else ()
            for axis, size in zip(sources, shape, strict=True)
        )
        return dataclasses.replace(view, dims=dims, is_gathered=True)

    return tuple(map(interpolated, views))
