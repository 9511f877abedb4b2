"""The checks for a PyTorch class, which runs through the bridge as in a trial."""

import functools

import jax
import numpy as np
import optax

from benchharness.bridges.pytorch.layout import from_torch_layout, to_torch_layout
from benchharness.bridges.pytorch.optimizer import Gradient, TorchOptimizer
from benchharness.bridges.pytorch.standalone.failures import is_numerical
from benchharness.errors import InputError
from benchharness.hyperparameters.config import Config
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.params.names import roles_from_names
from benchharness.params.paths import Tree
from benchharness.training.optimizer_check.quadratic import (
    FEW_STEPS,
    SMALL_RATE,
    Failure,
    Problem,
    Shapes,
    quadratic_loss,
)
from benchharness.training.step.state import to_arrays


class TorchProblem(Problem):
    """A `point` is the parameters, and the live optimizer with its number of steps."""

    def __init__(self, config: Config, shapes: Shapes) -> None:
        super().__init__(config, shapes)
        self._roles = roles_from_names(self._params)
        flatten = config.optimizer.hparams["flatten_kernels"]
        self._to_torch = jax.jit(functools.partial(to_torch_layout, self._roles, flatten))
        self._from_torch = jax.jit(functools.partial(from_torch_layout, self._roles, self._params))
        self._scaled_gradient = jax.jit(self._gradient_at)

    def trace(self) -> None:
        self._run(self._start(SMALL_RATE), SMALL_RATE, 1)

    def is_driven_whole(self) -> None:
        self._build(self._params, SMALL_RATE).vet(resumption=False)

    def keeps_shapes(self) -> None:
        _, (optimizer, _) = self._run(self._start(SMALL_RATE), SMALL_RATE, FEW_STEPS)
        before = self._to_torch(self._params)
        for path, [new] in optimizer.tensors().items():
            if (new.shape, new.dtype) != (before[path][0].shape, before[path][0].dtype):
                raise Failure(f"{path} has become {new.dtype}{list(new.shape)}")

    def resumes(self) -> None:
        super().resumes()
        self._build(self._params, SMALL_RATE).vet(wiring=False)

    def _unbroken_and_resumed(self) -> tuple[Tree, Tree]:
        halfway = params, (optimizer, step) = self._run(
            self._start(SMALL_RATE), SMALL_RATE, FEW_STEPS
        )
        again = self._build(params, SMALL_RATE)
        again.restore(optimizer.to_arrays())
        again.set_tensors(self._to_torch(params))
        unbroken, resumed = (
            to_arrays(self._run(point, SMALL_RATE, FEW_STEPS)[0])
            for point in (halfway, (params, (again, step)))
        )
        return unbroken, resumed

    def _evaluated(self, point: Tree, rate: float) -> Tree:
        params, (optimizer, step) = point
        with optimizer.evaluating(step) as has_own:
            return self._params_of(optimizer) if has_own else params

    def _start(self, rate: float) -> Tree:
        return self._params, (self._build(self._params, rate), 0)

    def _run(self, point: Tree, rate: float, steps: int, gradient_scale: float = 1.0) -> Tree:
        _, (optimizer, first) = point

        def gradient(_: str) -> Gradient:
            return jax.block_until_ready(self._scaled_gradient(optimizer.tensors(), gradient_scale))

        for step in range(first, first + steps):
            try:
                optimizer.step(step, rate, gradient)
            except InputError as error:
                if not is_numerical(error.__cause__):
                    raise
                return jax.tree.map(lambda w: w * np.nan, self._params), (optimizer, step)
        return self._params_of(optimizer), (optimizer, first + steps)

    def _gradient_at(self, tensors: Tree, scale: jax.Array) -> Gradient:
        loss, grads = jax.value_and_grad(quadratic_loss)(self._from_torch(tensors))
        return loss, self._to_torch(optax.tree.scale(scale, grads))

    def _build(self, params: Tree, rate: float) -> TorchOptimizer:
        choice, tensors = self._config.optimizer, self._to_torch(params)
        return TorchOptimizer(choice, TrainingHparams(), self._roles, tensors, rate)

    def _params_of(self, optimizer: TorchOptimizer) -> Tree:
        return jax.block_until_ready(self._from_torch(jax.tree.map(np.array, optimizer.tensors())))
