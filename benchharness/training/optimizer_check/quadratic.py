"""The quadratic problem, and each check on it for an optax optimizer."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchharness.hyperparameters.config import Config
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.optimizers.core.assembly import assemble
from benchharness.optimizers.core.extra_args import extra_args
from benchharness.optimizers.core.protocol import Optimizer
from benchharness.params.names import roles_from_names
from benchharness.params.paths import Tree, by_path
from benchharness.runtime import devices
from benchharness.training.step.state import from_arrays, shardings_of, to_arrays, with_shardings
from benchharness.training.workload.traced_hparams import Floats, floats_of_run

Shapes = dict[str, tuple[int, ...]]

SMALL_RATE = 1e-3
_RATES = (0.01, 0.1, 1.0, 1e-3, 10.0, 1e-4, 1e-5)
_DESCENT_STEPS = 200
FEW_STEPS = 12  # Past the warm-up and the first refresh that second-order methods tend to have.


class Failure(Exception):
    """The optimizer ran, and gave a wrong result."""


def quadratic_loss(params: Tree) -> jax.Array:
    """Its curvatures run from 0.1 to 1 in each tensor, and it is least where all entries are 1."""
    terms = (jnp.geomspace(1, 0.1, w.size) @ (w.ravel() - 1) ** 2 for w in jax.tree.leaves(params))
    return sum(terms, jnp.zeros(())) / 2


class Problem:
    """A `point` is the pair of parameters and optimizer state."""

    def __init__(self, config: Config, shapes: Shapes) -> None:
        self._config, self._shapes = config, shapes
        self._floats = floats_of_run(config, _DESCENT_STEPS)
        rng = np.random.default_rng(0)
        self._params = {name: np.array(rng.normal(size=s), "f") for name, s in shapes.items()}
        self._init, self._step = jax.jit(self._first_point), jax.jit(self._next_point)

    def trace(self) -> None:
        self._step.lower(*self._abstract_arguments())

    def keeps_shapes(self) -> None:
        arguments = self._abstract_arguments()
        results = jax.eval_shape(self._update, *arguments)
        for name, before, after in zip(("update", "state"), arguments[0], results, strict=True):
            expected: Tree = jax.tree.structure(before)
            if expected != (found := jax.tree.structure(after)):
                raise Failure(f"the {name} should be {expected}, but is {found}")
            for (path, old), new in zip(
                by_path(before).items(), jax.tree.leaves(after), strict=True
            ):
                if (old.shape, old.dtype) != (new.shape, new.dtype):
                    raise Failure(
                        f"{path} of the {name} should be {old.dtype}{list(old.shape)}, "
                        f"but is {new.dtype}{list(new.shape)}"
                    )

    def survives(self, rate: float, gradient_scale: float) -> None:
        point = self._run(self._start(SMALL_RATE), rate, FEW_STEPS, gradient_scale)
        params, _ = self._run(point, SMALL_RATE, FEW_STEPS)
        broken = [path for path, w in to_arrays(params).items() if not np.isfinite(w).all()]
        if broken:
            raise Failure(f"NaN or infinity in {', '.join(broken)}")

    def resumes(self) -> None:
        unbroken, resumed = self._unbroken_and_resumed()
        if any(unbroken[path].tobytes() != resumed[path].tobytes() for path in unbroken):
            raise Failure(
                "a restored run differs from an unbroken one. Keep counters and random keys in "
                "the state, not in Python"
            )

    def descends(self) -> str:
        for rate in _RATES:
            params = self._evaluated(self._run(self._start(rate), rate, _DESCENT_STEPS), rate)
            share = float(jax.jit(quadratic_loss)(params) / jax.jit(quadratic_loss)(self._params))
            if share < 0.5:
                return f"{share:.1%} of the loss is left after {_DESCENT_STEPS} steps at {rate:g}"
        raise Failure(
            f"no rate from {min(_RATES):g} to {max(_RATES):g} halves the loss in {_DESCENT_STEPS} "
            "steps. Updates are added to the parameters: is their sign right?"
        )

    def outcome(self, rate: float, gradient_scale: float, steps: int) -> bytes:
        """The trained parameters and the evaluated ones."""
        point = self._run(self._start(rate), rate, steps, gradient_scale)
        tensors = jax.tree.leaves((point[0], self._evaluated(point, rate)))
        return b"".join(np.asarray(tensor).tobytes() for tensor in tensors)

    def _unbroken_and_resumed(self) -> tuple[Tree, Tree]:
        halfway = self._run(self._start(SMALL_RATE), SMALL_RATE, FEW_STEPS)
        restored = from_arrays(with_shardings(halfway), to_arrays(halfway))
        unbroken = to_arrays(self._run(halfway, SMALL_RATE, FEW_STEPS))
        again = Problem(self._config, self._shapes)  # Traced anew, as in another process.
        return unbroken, to_arrays(again._run(restored, SMALL_RATE, FEW_STEPS))

    def _evaluated(self, point: Tree, rate: float) -> Tree:
        params, state = point
        eval_params = self._optimizer(self._floats, rate).eval_params
        return eval_params(state, params) if eval_params else params

    def _optimizer(self, floats: Floats, rate: Tree) -> Optimizer:
        choice = self._config.optimizer.replace(**floats["optimizer"])
        return assemble(choice, rate, TrainingHparams(), roles_from_names(self._params))

    def _first_point(self, floats: Floats, rate: Tree) -> Tree:
        params = jax.tree.map(jnp.asarray, self._params)
        return params, self._optimizer(floats, rate).init(params)

    def _update(self, point: Tree, floats: Tree, rate: Tree, gradient_scale: Tree) -> Tree:
        params, state = point
        loss, grads = jax.value_and_grad(quadratic_loss)(params)
        grads = optax.tree.scale(gradient_scale, grads)
        extra = extra_args(
            loss, grads, lambda at: loss + gradient_scale * (quadratic_loss(at) - loss)
        )
        return self._optimizer(floats, rate).update(grads, state, params, **extra)

    def _next_point(self, point: Tree, *others: Tree) -> Tree:
        updates, state = self._update(point, *others)
        return optax.apply_updates(point[0], updates), state

    def _abstract_arguments(self) -> Sequence[Tree]:
        rate = np.float32(SMALL_RATE)
        return self._init.eval_shape(self._floats, rate), self._floats, rate, np.float32(1)

    def _start(self, rate: float) -> Tree:
        point = self._init(self._floats, np.float32(rate))
        return jax.device_put(point, shardings_of(with_shardings(point)))

    def _run(self, point: Tree, rate: float, steps: int, gradient_scale: float = 1.0) -> Tree:
        others = devices.place((self._floats, np.float32(rate), np.float32(gradient_scale)))
        for _ in range(steps):
            point = jax.block_until_ready(self._step(point, *others))
        return point
