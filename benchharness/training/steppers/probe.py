"""What an optimizer's update depends on, found by tracing it on a stand-in for the model."""

import collections
import dataclasses
from typing import Any

import jax
import jax.extend.core
import numpy as np
import optax

from benchharness.optimizers.core.extra_args import extra_args
from benchharness.params.paths import Tree
from benchharness.runtime import compiler
from benchharness.training.initial_state import state_template
from benchharness.training.setup import TrialSetup
from benchharness.training.step.update import StepSpec

_MARKER_SHAPE = (1,) * 9


@dataclasses.dataclass(frozen=True)
class Probe:
    """What one update does.

    Attributes:
        reads_rate: False if the optimizer reads the learning rate only in `init`.
        passes: Its own `forward` and `backward` passes through the model, and as `varying` those
            in a loop or branch that depends on values.
    """

    reads_rate: bool
    passes: collections.Counter[str]


def probe(setup: TrialSetup) -> Probe:
    """Trials that share a compiled step share this trace."""
    template = state_template(setup)
    shapes = template.params, template.optimizer_state, compiler.abstract(setup.floats)
    leaves, structure = jax.tree.flatten(shapes)
    return compiler.cached(_trace, setup.step_spec, structure, leaves)


def _trace(spec: StepSpec, structure: Tree, leaves: list[Tree]) -> Probe:
    def update(rate: Tree, cost: Tree, params: Tree, state: Tree, floats: Tree) -> Tree:
        extra = extra_args(cost, params, _marked_objective)
        return spec.build_optimizer(floats, rate).update(params, state, params, **extra)

    one = np.float32(1)
    with spec.workload.layout.in_use():
        jaxpr = jax.make_jaxpr(update)(one, one, *jax.tree.unflatten(structure, leaves)).jaxpr
    return Probe(_depends_on_first_input(jaxpr), _count_passes(jaxpr))


def _marked_objective(params: Tree) -> jax.Array:
    """A forward pass leaves a `cumsum` in the trace, and a backward pass leaves a reversed one."""
    marked = jax.lax.cumsum(optax.tree.norm(params, squared=True).reshape(_MARKER_SHAPE))
    return (marked**2).sum()


def _count_passes(jaxpr: jax.extend.core.Jaxpr) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for equation in jaxpr.eqns:
        name, first = equation.primitive.name, next(iter(equation.outvars), None)
        if name == "cumsum" and (shape := _shape(first))[-len(_MARKER_SHAPE) :] == _MARKER_SHAPE:
            # Any further axes come from `vmap`.
            counts["backward" if equation.params["reverse"] else "forward"] += int(np.prod(shape))
        repeats = equation.params["length"] if name == "scan" else 1
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            for kind, count in _count_passes(inner).items():
                counts["varying" if name in ("cond", "while") else kind] += repeats * count
    return counts


def _shape(variable: Any) -> tuple[int, ...]:
    return variable.aval.shape


def _depends_on_first_input(jaxpr: jax.extend.core.Jaxpr) -> bool:
    affected = {jaxpr.invars[0]}

    def any_affected(atoms: list[Tree]) -> bool:
        return any(isinstance(atom, jax.extend.core.Var) and atom in affected for atom in atoms)

    for equation in jaxpr.eqns:
        if any_affected(equation.invars):
            affected.update(equation.outvars)
    return any_affected(jaxpr.outvars)
