"""Tries an optimizer on a small quadratic, in the way that the trainer would use it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchharness.errors import InputError, describe_failure
from benchharness.hyperparameters.config import Config
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.optimizers.assembly import assemble
from benchharness.optimizers.extra_args import extra_args
from benchharness.optimizers.protocol import Optimizer
from benchharness.params.names import roles_from_names
from benchharness.params.paths import Tree, by_path
from benchharness.runtime import devices
from benchharness.training.step.state import from_arrays, shardings_of, to_arrays, with_shardings
from benchharness.training.workload.traced_hparams import Floats, floats_of

_Shapes = dict[str, tuple[int, ...]]

_BASIC_SHAPES: _Shapes = {"kernel": (6, 4), "bias": (4,)}
_OTHER_SHAPES: dict[str, _Shapes] = {
    "takes scalars": {"gain": ()},
    "takes 4-D kernels": {"filter": (3, 3, 2, 4)},
}
_SMALL_RATE = 1e-3
_RATES = (0.01, 0.1, 1.0, 1e-3, 10.0, 1e-4, 1e-5)
_DESCENT_STEPS = 200
_FEW_STEPS = 12  # Past the warm-up and the first refresh that second-order methods tend to have.


@dataclasses.dataclass(frozen=True)
class Finding:
    claim: str
    passed: bool
    detail: str


class _Failure(Exception):
    """The optimizer ran, and gave a wrong result."""


def check_optimizer(config: Config) -> Iterator[Finding]:
    """Yields each finding as it is made. It stops at a failure that the rest would only repeat."""
    shapes = dict(_BASIC_SHAPES)
    yield (finding := _attempt("compiles", _Problem(config, shapes).trace))
    if not finding.passed:
        return
    for claim, more in _OTHER_SHAPES.items():
        yield (finding := _attempt(claim, _Problem(config, shapes | more).trace))
        shapes |= more if finding.passed else {}
    problem = _Problem(config, shapes)
    yield (finding := _attempt("keeps its shapes and dtypes", problem.keeps_shapes))
    if not finding.passed:
        return
    yield _attempt("survives zero gradients", lambda: problem.survives(_SMALL_RATE, 0.0))
    yield _attempt("survives a rate of 0", lambda: problem.survives(0.0, 1.0))
    yield _attempt("resumes exactly", problem.resumes)
    yield _attempt("descends on a quadratic", problem.descends)


def _attempt(claim: str, check: Callable[[], str | None]) -> Finding:
    try:
        with jax.set_mesh(devices.mesh()):
            return Finding(claim, True, check() or "")
    except _Failure as failure:
        return Finding(claim, False, str(failure))
    except Exception as error:
        return Finding(claim, False, _explain(error))


def _explain(error: Exception) -> str:
    if isinstance(error, InputError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # The optimizer's own.
    explanation = describe_failure(error)
    if isinstance(error, jax.errors.JAXTypeError):
        hint = " The rate is always traced, and so are float hparams with traceable=True."
        message = str(error).partition("\n")[0]
        return explanation.replace(message, message + hint, 1)
    return explanation


def _loss(params: Tree) -> jax.Array:
    """Its curvatures run from 0.1 to 1 in each tensor, and it is least where all entries are 1."""
    terms = (jnp.geomspace(1, 0.1, w.size) @ (w.ravel() - 1) ** 2 for w in jax.tree.leaves(params))
    return sum(terms, jnp.zeros(())) / 2


class _Problem:
    """A `point` is the pair of parameters and optimizer state."""

    def __init__(self, config: Config, shapes: _Shapes) -> None:
        self._config, self._shapes = config, shapes
        self._floats = floats_of(config)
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
                raise _Failure(f"the {name} should be {expected}, but is {found}")
            for (path, old), new in zip(
                by_path(before).items(), jax.tree.leaves(after), strict=True
            ):
                if (old.shape, old.dtype) != (new.shape, new.dtype):
                    raise _Failure(
                        f"{path} of the {name} should be {old.dtype}{list(old.shape)}, "
                        f"but is {new.dtype}{list(new.shape)}"
                    )

    def survives(self, rate: float, gradient_scale: float) -> None:
        point = self._run(self._start(_SMALL_RATE), rate, _FEW_STEPS, gradient_scale)
        params, _ = self._run(point, _SMALL_RATE, _FEW_STEPS)
        broken = [path for path, w in to_arrays(params).items() if not np.isfinite(w).all()]
        if broken:
            raise _Failure(f"NaN or infinity in {', '.join(broken)}")

    def resumes(self) -> None:
        halfway = self._run(self._start(_SMALL_RATE), _SMALL_RATE, _FEW_STEPS)
        restored = from_arrays(with_shardings(halfway), to_arrays(halfway))
        unbroken = to_arrays(self._run(halfway, _SMALL_RATE, _FEW_STEPS))
        # Traced anew, as in another process.
        again = _Problem(self._config, self._shapes)
        resumed = to_arrays(again._run(restored, _SMALL_RATE, _FEW_STEPS))
        if any(unbroken[path].tobytes() != resumed[path].tobytes() for path in unbroken):
            raise _Failure(
                "a restored run differs from an unbroken one. Keep counters and random keys in "
                "the state, not in Python"
            )

    def descends(self) -> str:
        for rate in _RATES:
            params, state = self._run(self._start(rate), rate, _DESCENT_STEPS)
            if eval_params := self._optimizer(self._floats, rate).eval_params:
                params = eval_params(state, params)
            share = float(jax.jit(_loss)(params) / jax.jit(_loss)(self._params))
            if share < 0.5:
                return f"{share:.1%} of the loss is left after {_DESCENT_STEPS} steps at {rate:g}"
        raise _Failure(
            f"no rate from {min(_RATES):g} to {max(_RATES):g} halves the loss in {_DESCENT_STEPS} "
            "steps. Updates are added to the parameters: is their sign right?"
        )

    def _optimizer(self, floats: Floats, rate: Tree) -> Optimizer:
        choice = self._config.optimizer.replace(**floats["optimizer"])
        return assemble(choice, rate, TrainingHparams(), roles_from_names(self._params))

    def _first_point(self, floats: Floats, rate: Tree) -> Tree:
        params = jax.tree.map(jnp.asarray, self._params)
        return params, self._optimizer(floats, rate).init(params)

    def _update(self, point: Tree, floats: Tree, rate: Tree, gradient_scale: Tree) -> Tree:
        params, state = point
        loss, grads = jax.value_and_grad(_loss)(params)
        grads = optax.tree.scale(gradient_scale, grads)
        extra = extra_args(loss, grads, lambda at: loss + gradient_scale * (_loss(at) - loss))
        return self._optimizer(floats, rate).update(grads, state, params, **extra)

    def _next_point(self, point: Tree, *others: Tree) -> Tree:
        updates, state = self._update(point, *others)
        return optax.apply_updates(point[0], updates), state

    def _abstract_arguments(self) -> Sequence[Tree]:
        rate = np.float32(_SMALL_RATE)
        return self._init.eval_shape(self._floats, rate), self._floats, rate, np.float32(1)

    def _start(self, rate: float) -> Tree:
        point = self._init(self._floats, np.float32(rate))
        return jax.device_put(point, shardings_of(with_shardings(point)))

    def _run(self, point: Tree, rate: float, steps: int, gradient_scale: float = 1.0) -> Tree:
        others = devices.place((self._floats, np.float32(rate), np.float32(gradient_scale)))
        for _ in range(steps):
            point = jax.block_until_ready(self._step(point, *others))
        return point
