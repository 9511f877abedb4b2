"""Curvature at every report of a running trial."""

import inspect
from collections.abc import Callable
from typing import Any

from benchharness.curvature.config import CurvatureConfig
from benchharness.curvature.evaluator import CurvatureEvaluator, scalars_of
from benchharness.registry import callbacks
from benchharness.training.trial.callbacks import Snapshot, TrialContext


@callbacks.register("hessian")
def hessian(trial: TrialContext, **config: Any) -> Callable[[Snapshot], dict[str, float]]:
    """Adds the scalars of `benchharness hessian` to each report, as NAME/KEY."""
    # The callback keeps no arrays, so it skips the work that gives nothing else.
    arrays_off: dict[str, Any] = {"eval_hess_grad_overlap": False, "compute_interps": False}
    evaluate = CurvatureEvaluator(trial.setup, CurvatureConfig(**config | arrays_off))
    return lambda snapshot: scalars_of(evaluate(snapshot.state))


# Its hparams are the config's fields.
_trial, _ = inspect.signature(hessian).parameters.values()
hessian.__dict__["__signature__"] = inspect.Signature(
    [_trial, *inspect.signature(CurvatureConfig).parameters.values()]
)
