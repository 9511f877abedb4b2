"""What is measured at one step of a replay."""

import collections
import math
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchharness.curvature.config import CurvatureConfig
from benchharness.curvature.evaluator import CurvatureEvaluator, in_float32
from benchharness.errors import InputError
from benchharness.explanation.noise_scale import gradient_noise_scale
from benchharness.params.paths import Tree, by_path
from benchharness.runtime.compiler import Program
from benchharness.training.setup import TrialSetup
from benchharness.training.step.state import TrainState

_SHARPNESS = {"max_eig_hess": "sharpness", "max_eig_precond": "preconditioned_sharpness"}


class Meter:
    def __init__(self, setup: TrialSetup) -> None:
        self._setup, self._exact = setup, in_float32(setup)
        offers = setup.step_spec.build_optimizer(setup.floats, 1.0).precondition is not None
        config = CurvatureConfig(
            num_batches=4,
            num_lanczos_steps=30,
            tolerance=0.01,
            num_eigens=1,
            eval_hess_grad_overlap=False,
            precondition=offers,
        )
        self._curvature: CurvatureEvaluator | None = None
        try:
            self._curvature = CurvatureEvaluator(setup, config)
        except InputError as error:
            warnings.warn(f"the sharpness is left out, as {error}")

    def __call__(self, state: TrainState, take_step: Callable[[], TrainState]) -> dict[str, float]:
        """The landscape at `state`, and the size of the trial's own next update."""
        curvature = self._curvature(state) if self._curvature else {}
        row = {name: curvature[key] for key, name in _SHARPNESS.items() if key in curvature}
        row["noise_scale"] = gradient_noise_scale(self._exact, state)
        before = jax.tree.map(jnp.copy, state.params)  # The step reuses their memory.
        squares = jax.device_get(Program(_squares)(before, take_step().params))
        totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(3))
        for path, tensor in by_path(before).items():
            totals[self._setup.workload.roles[path].role] += (*squares[path], tensor.size)
        for role, (update, weight, size) in totals.items():
            row[f"update_rms/{role}"] = math.sqrt(update / size)
            row[f"update_ratio/{role}"] = math.sqrt(update / weight) if weight else math.nan
        return row


def _squares(before: Tree, after: Tree) -> dict[str, tuple[jax.Array, ...]]:
    """For each tensor, the squared norms of its update and of itself."""
    new = by_path(after)
    return {
        path: tuple(optax.tree.norm(x, squared=True) for x in (new[path] - old, old))
        for path, old in by_path(before).items()
    }
