"""The layout of a traced `scan`, from its shapes. JAX's own record of it differs by version."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from benchharness.params.tracing.views import shape_of


def carried_operands(scan: JaxprEqn) -> slice:
    """Those before are shared by all iterations, and those after are scanned over."""
    body = scan.params["jaxpr"].jaxpr
    end = _num_unstacked(scan.invars, body.invars)
    return slice(end - _num_unstacked(scan.outvars, body.outvars), end)


def _num_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(shape_of(one) == shape_of(other) for one, other in zip(outer, inner, strict=True))
