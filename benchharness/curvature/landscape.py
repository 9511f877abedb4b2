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
from benchharness.curvature.batches import FixedBatches
from benchharness.datasets.core.splits import Batch
from benchharness.params.paths import Tree
from benchharness.runtime import devices
from benchharness.training.step.keys import Purpose, key_for
from benchharness.training.step.objective import Objective
from benchharness.training.step.state import TrainState
from benchharness.training.step.update import build_optimizer
from benchharness.training.workload.description import Workload


class _Model(NamedTuple):
    """The state without the optimizer's part, so that all optimizers share an executable."""

    params: Tree
    model_state: Tree
    step: jax.Array


@dataclasses.dataclass(frozen=True)
class _OnBatch:
    """Traced: what one batch contributes. Each term takes one argument and is averaged."""

    objective: Objective
    state: _Model
    batch: Batch
    key: jax.Array

    def outputs(self, params: Tree) -> jax.Array:
        state, inputs = self.state, self.batch["inputs"]
        return self.objective.network.apply(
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
        outputs, forward = jax.linearize(self.outputs, params)
        of_outputs = functools.partial(self.objective.of_outputs, batch=self.batch)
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
    """Every executable is shared by all states and trials of the workload."""

    def __init__(self, workload: Workload, batches: FixedBatches, state: TrainState) -> None:
        self._workload, self._batches, self._state = workload, batches, state
        self._floats = devices.place(workload.floats)
        model = _Model(state.params, state.model_state, state.step)
        self._fixed = model, {"training": self._floats["training"], "optimizer": {}}
        self._linear: dict[str, Tree] = {}
        self.size = sum(leaf.size for leaf in jax.tree.leaves(state.params))

    def product(self, matrix: str, vector: Vector) -> Vector:
        """With the `hessian` or the `gauss_newton` matrix."""
        if len(self._batches) == 1:
            linear = self._linearized(matrix)
            return self._workload.run_shared(("linear", matrix), _apply, linear, vector)
        return _ravel(self._mean(matrix, self.as_tree(vector), self._batches))

    def covariance_product(self, vector: Vector) -> Vector:
        argument = self.as_tree(vector), self._gradient
        return _ravel(self._mean("covariance", argument, self._batches))

    def gradient(self) -> Vector:
        return _ravel(self._gradient)

    def batch_gradient(self, number: int) -> Vector:
        return _ravel(self._mean("gradient", self._state.params, [self._batches.whole(number)]))

    def loss(self, displacement: Vector) -> float:
        moved = self.as_tree(_ravel(self._state.params) + displacement)
        return float(self._mean("loss", moved, self._batches, zero=np.float32(0)))

    def update(self, number: int, rate: float) -> Vector:
        """What the optimizer would add to the parameters for batch `number`."""

        def update(state: TrainState, floats: Tree, rate: Tree, grads: Tree, cost: Tree) -> Tree:
            optimizer = build_optimizer(self._workload, floats, rate)
            return optimizer.update(grads, state.optimizer_state, state.params, value=cost)[0]

        batch = [self._batches.whole(number)]
        grads = self._mean("gradient", self._state.params, batch)
        cost = self._mean("loss", self._state.params, batch, zero=np.float32(0))
        arguments = self._state, self._floats, np.float32(rate), grads, cost
        return _ravel(
            self._workload.run_shared(("update", self._workload.optimizer_key), update, *arguments)
        )

    def precondition(self, vector: Vector) -> Vector:
        """P^(-1/2) `vector`."""

        def precondition(state: TrainState, floats: Tree, vector: Tree) -> Tree:
            optimizer: Any = build_optimizer(self._workload, floats, 1.0)
            return optimizer.precondition(state.optimizer_state, state.params, vector)

        key, arguments = (
            ("precondition", self._workload.optimizer_key),
            (self._floats, self.as_tree(vector)),
        )
        return _ravel(self._workload.run_shared(key, precondition, self._state, *arguments))

    def as_tree(self, vector: Vector) -> Tree:
        return self._workload.run_shared("unravel", _unravel, self._state.params, vector)

    @functools.cached_property
    def _gradient(self) -> Tree:
        return self._mean("gradient", self._state.params, self._batches)

    def _mean(self, term: str, argument: Tree, batches: Iterable[Tree], zero: Any = None) -> Tree:
        """A Python loop holds one batch at a time, and keeps convolutions off XLA's slow path."""
        like = (self._state.params if zero is None else zero), np.float32(0)
        sums = self._workload.run_shared("zeros", optax.tree.zeros_like, like)
        add = functools.partial(self._add, term)
        for batch in batches:
            arguments = jax.block_until_ready(sums), *self._fixed, argument, batch
            sums = self._workload.run_shared(("curvature", term), add, *arguments, donate_argnums=0)
        return _divide(*sums)

    def _add(
        self, term: str, sums: Tree, state: _Model, floats: Tree, argument: Tree, read: Tree
    ) -> Tree:
        on_batch = self._on_batch(state, floats, read)
        with jax.default_matmul_precision("highest"):
            value = getattr(on_batch, term)(argument)
        weight = on_batch.batch["weights"].sum()
        return optax.tree.add_scale(sums[0], weight, value), sums[1] + weight

    def _linearized(self, matrix: str) -> Tree:
        """With a single batch, all that does not depend on the vector is computed once and kept."""

        def linearize(state: _Model, floats: Tree, read: Tree) -> Tree:
            product = getattr(self._on_batch(state, floats, read), matrix)
            flat, unravel = ravel_pytree(state.params)
            with jax.default_matmul_precision("highest"):
                return jax.linearize(lambda v: ravel_pytree(product(unravel(v)))[0], flat)[1]

        if matrix not in self._linear:
            arguments = *self._fixed, self._batches[0]
            self._linear[matrix] = self._workload.run_shared(
                ("linearize", matrix), linearize, *arguments, out_shardings=None
            )
        return self._linear[matrix]

    def _on_batch(self, state: _Model, floats: Tree, read: Tree) -> _OnBatch:
        stored, counts, seed, number = read
        batch = self._workload.prepare_for_training(stored, seed, number)
        batch = batch | {"weights": (batch["weights"].T * counts).T}
        key = key_for(Purpose.DROPOUT, seed, number, 0)
        return _OnBatch(self._workload.objective(floats), state, batch, key)


def _apply(linear: Callable[[Vector], Vector], vector: Vector) -> Vector:
    return linear(vector)


@jax.jit
def _ravel(tree: Tree) -> Vector:
    return ravel_pytree(tree)[0]


def _unravel(like: Tree, vector: Vector) -> Tree:
    return ravel_pytree(like)[1](vector)


@jax.jit
def _divide(total: Tree, weight: jax.Array) -> Tree:
    return optax.tree.scale(1 / jnp.where(weight > 0, weight, 1), total)
