"""The training objective around one state, with parameters as one flat vector."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from benchharness.curvature.basis import Vector
from benchharness.curvature.batches import FixedBatch, FixedBatches
from benchharness.datasets.core.splits import Batch
from benchharness.optimizers.core.extra_args import extra_args
from benchharness.params.paths import Tree
from benchharness.runtime import devices
from benchharness.runtime.compiler import Program
from benchharness.training.setup import TrialSetup
from benchharness.training.step.batches import augmented
from benchharness.training.step.keys import Purpose, key_for
from benchharness.training.step.objective import Objective
from benchharness.training.step.state import TrainState
from benchharness.training.step.update import StepSpec
from benchharness.training.workload.description import Workload
from benchharness.training.workload.network import is_floating


class _Model(NamedTuple):
    """The state without the optimizer's part, so that all optimizers share an executable."""

    params: Tree
    model_state: Tree
    step: jax.Array


@dataclasses.dataclass(frozen=True)
class _BatchTerms:
    """One batch's loss, gradient and matrix-vector products. `_add_term` calls them by name."""

    objective: Objective
    state: _Model
    batch: Batch
    key: jax.Array

    def outputs(self, params: Tree) -> Tree:
        state, inputs = self.state, self.batch["inputs"]
        return self.objective.workload.network.apply(
            params, state.model_state, inputs, state.step, self.key
        )[0]

    def loss(self, params: Tree) -> jax.Array:
        return self.objective(
            params, self.state.model_state, self.batch, self.state.step, self.key
        )[0]

    def gradient(self, params: Tree) -> Tree:
        return jax.grad(self.loss)(params)

    def hessian(self, vector: Tree) -> Tree:
        return _hessian_product(self.loss, self.state.params, vector)

    def gauss_newton(self, vector: Tree) -> Tree:
        params = self.state.params

        def floating(params: Tree) -> tuple[Tree, Tree]:
            """Lengths and masks among the outputs have no derivative."""
            all_outputs = self.outputs(params)
            return jax.tree.map(lambda x: x if is_floating(x) else None, all_outputs), all_outputs

        outputs, forward, all_outputs = jax.linearize(floating, params, has_aux=True)

        def of_outputs(moved: Tree) -> jax.Array:
            joined = jax.tree.map(lambda old, new: old if new is None else new, all_outputs, moved)
            return self.objective.of_outputs(joined, self.batch)

        curved = _hessian_product(of_outputs, outputs, forward(vector))
        penalty = _hessian_product(self.objective.penalty, params, vector)
        return optax.tree.add(jax.linear_transpose(forward, params)(curved)[0], penalty)

    def covariance(self, vector_and_mean: tuple[Tree, Tree]) -> Tree:
        vector, mean = vector_and_mean
        deviation = optax.tree.sub(self.gradient(self.state.params), mean)
        return optax.tree.scale(optax.tree.vdot(deviation, vector), deviation)


def _hessian_product(function: Callable[[Tree], Any], point: Tree, vector: Tree) -> Tree:
    return jax.jvp(jax.grad(function), (point,), (vector,))[1]


class Landscape:
    """Means over the fixed batches. All states and trials of a workload share its programs."""

    def __init__(self, setup: TrialSetup, batches: FixedBatches, state: TrainState) -> None:
        self._spec, self._batches, self._state = setup.step_spec, batches, state
        self._workload = setup.workload
        self._program = functools.partial(
            Program, like_params=True, compiler_options=setup.workload.compiler_options
        )
        # Cached, since computing a cache key takes as long as a small product.
        self._add = functools.cache(
            lambda term: self._program(_add_term, setup.workload, term, donate_argnums=0)
        )
        self.place = setup.workload.layout.place
        self._ravel = self._program(_ravel)
        self._floats = devices.place(setup.floats)
        model = _Model(state.params, state.model_state, state.step)
        self._constants = model, {"training": self._floats["training"], "optimizer": {}}
        self._linear: dict[str, Tree] = {}
        self.size = sum(leaf.size for leaf in jax.tree.leaves(state.params))

    def product(self, matrix: str, vector: Vector) -> Vector:
        """`matrix` times `vector`, where `matrix` is `hessian` or `gauss_newton`."""
        # Linearizing keeps all activations, which is what sharding and remat are there to avoid.
        saves_memory = self._workload.layout.shards > 1 or self._workload.training.remat != "none"
        if len(self._batches) == 1 and not saves_memory:
            return self._program(_apply)(self._linearized(matrix), vector)
        return self._ravel(self._mean(matrix, self.as_tree(vector), self._batches))

    def covariance_product(self, vector: Vector) -> Vector:
        argument = self.as_tree(vector), self._gradient
        return self._ravel(self._mean("covariance", argument, self._batches))

    def gradient(self) -> Vector:
        return self._ravel(self._gradient)

    def batch_gradient(self, number: int) -> Vector:
        return self._ravel(
            self._mean("gradient", self._state.params, [self._batches.unmasked(number)])
        )

    def loss(self, displacement: Vector) -> float:
        moved = self.as_tree(self._ravel(self._state.params) + displacement)
        return float(self._mean("loss", moved, self._batches, zero=np.float32(0)))

    def update(self, number: int, rate: float) -> Vector:
        """What the optimizer would add to the parameters for batch `number`."""
        batch = [self._batches.unmasked(number)]
        grads = self._mean("gradient", self._state.params, batch)
        cost = self._mean("loss", self._state.params, batch, zero=np.float32(0))
        arguments = self._state, self._floats, np.float32(rate), grads, cost, batch[0]
        return self._ravel(self._program(_update, self._spec)(*arguments))

    def precondition(self, vector: Vector) -> Vector:
        """P^(-1/2) `vector`."""
        program = self._program(_precondition, self._spec)
        return self._ravel(program(self._state, self._floats, self.as_tree(vector)))

    def as_tree(self, vector: Vector) -> Tree:
        return self._program(_unravel)(self._state.params, vector)

    @functools.cached_property
    def _gradient(self) -> Tree:
        return self._mean("gradient", self._state.params, self._batches)

    def _mean(
        self, term: str, argument: Tree, batches: Iterable[FixedBatch], zero: Any = None
    ) -> Tree:
        """In a Python loop: a compiled one holds all batches, and on a CPU slows convolutions."""
        like = (self._state.params if zero is None else zero), np.float32(0)
        sums = self._program(optax.tree.zeros_like)(like)
        for batch in batches:
            sums = self._add(term)(jax.block_until_ready(sums), *self._constants, argument, batch)
        return _divide(*sums)

    def _linearized(self, matrix: str) -> Tree:
        """The product on a single batch, with the forward and backward passes cached."""
        if matrix not in self._linear:
            program = self._program(_linearize, self._workload, matrix, out_shardings=None)
            self._linear[matrix] = program(*self._constants, self._batches[0])
        return self._linear[matrix]


def _batch_terms(workload: Workload, state: _Model, floats: Tree, fixed: FixedBatch) -> _BatchTerms:
    stored, is_counted, seed, number = fixed
    batch = augmented(workload, stored, seed, number)
    batch = batch | {"weights": (batch["weights"].T * is_counted).T}
    key = key_for(Purpose.DROPOUT, seed, number, 0)
    return _BatchTerms(Objective.of(workload, floats), state, batch, key)


def _add_term(
    workload: Workload,
    term: str,
    sums: Tree,
    state: _Model,
    floats: Tree,
    point: Tree,
    fixed: FixedBatch,
) -> Tree:
    terms = _batch_terms(workload, state, floats, fixed)
    with jax.default_matmul_precision("highest"):
        value = getattr(terms, term)(point)
    weight = terms.batch["weights"].sum()
    return optax.tree.add_scale(sums[0], weight, value), sums[1] + weight


def _linearize(
    workload: Workload, matrix: str, state: _Model, floats: Tree, fixed: FixedBatch
) -> Tree:
    product = getattr(_batch_terms(workload, state, floats, fixed), matrix)
    flat, unravel = ravel_pytree(state.params)
    with jax.default_matmul_precision("highest"):
        return jax.linearize(lambda v: ravel_pytree(product(unravel(v)))[0], flat)[1]


def _update(
    spec: StepSpec,
    state: TrainState,
    floats: Tree,
    rate: Tree,
    grads: Tree,
    cost: Tree,
    fixed: FixedBatch,
) -> Tree:
    optimizer = spec.build_optimizer(floats, rate)
    model = _Model(state.params, state.model_state, state.step)
    extra = extra_args(cost, grads, _batch_terms(spec.workload, model, floats, fixed).loss)
    return optimizer.update(grads, state.optimizer_state, state.params, **extra)[0]


def _precondition(spec: StepSpec, state: TrainState, floats: Tree, vector: Tree) -> Tree:
    optimizer: Any = spec.build_optimizer(floats, 1.0)
    return optimizer.precondition(state.optimizer_state, state.params, vector)


def _apply(linear: Callable[[Vector], Vector], vector: Vector) -> Vector:
    return linear(vector)


def _ravel(tree: Tree) -> Vector:
    return ravel_pytree(tree)[0]


def _unravel(like: Tree, vector: Vector) -> Tree:
    return ravel_pytree(like)[1](vector)


@jax.jit
def _divide(total: Tree, weight: jax.Array) -> Tree:
    return optax.tree.scale(1 / jnp.where(weight > 0, weight, 1), total)
