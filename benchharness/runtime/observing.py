"""Brings values from inside a model to the host, even from a scan or a remat."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from benchharness.params.paths import Tree

Report = Callable[[str, jax.Array], Any]
"""Takes a name and a value."""


def observed(forward: Callable[..., Tree], on_host: Report) -> Callable[..., None]:
    """Compiles `forward(report, *arguments)`. Each `report` reaches `on_host`, in order.

    The arguments must be on a single device, as ordered callbacks need.
    """

    def report(name: str, value: jax.Array) -> None:
        jax.debug.callback(functools.partial(on_host, name), value, ordered=True)

    compiled = jax.jit(functools.partial(forward, report))

    def run(*arguments: Tree) -> None:
        nonlocal compiled
        try:
            compiled(*arguments)
        except ValueError:  # The scan of recent Flax versions refuses a body with callbacks.
            compiled = jax.jit(functools.partial(_report_from_derivative, forward, report))
            compiled(*arguments)
        jax.effects_barrier()

    return run


def _report_from_derivative(forward: Callable[..., Tree], report: Report, *args: Tree) -> Tree:
    """`forward(report, *args)`, with the callbacks added by a derivative after Flax's checks.

    It is only a fallback, since its tracer cannot enter a layer with a custom derivative.
    """

    @functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
    def deferred(trigger: jax.Array, name: str, value: jax.Array) -> jax.Array:
        return trigger

    @deferred.defjvp
    def report_when_differentiated(name: str, primals: Any, tangents: Any) -> Any:
        report(name, primals[1])
        return primals[0], tangents[0]

    def triggered(trigger: jax.Array) -> Tree:
        return forward(functools.partial(deferred, trigger), *args)

    return jax.jvp(triggered, (0.0,), (1.0,))[0]
