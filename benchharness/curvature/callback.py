"""Curvature at every report of a running trial."""

from collections.abc import Callable
from typing import Any

from benchharness.curvature.config import CurvatureConfig
from benchharness.curvature.evaluator import CurvatureEvaluator, scalars_of
from benchharness.registry import callbacks
from benchharness.registry.signature import with_hparams_of
from benchharness.training.trial.callbacks import Snapshot, TrialContext


@callbacks.register("hessian")
@with_hparams_of(CurvatureConfig)
def hessian(trial: TrialContext, **config: Any) -> Callable[[Snapshot], dict[str, float]]:
    """Adds the scalars of `benchharness hessian` to each report, as NAME/KEY."""
    # Only scalars are logged, so skip the measurements that produce only arrays.
    arrays_off: dict[str, Any] = {"eval_hess_grad_overlap": False, "compute_interps": False}
    evaluate = CurvatureEvaluator(trial.setup, CurvatureConfig(**config | arrays_off))
    return lambda snapshot: scalars_of(evaluate(snapshot.state))
