"""A trial as a run of MLflow."""

import math
import os
import re
import threading
import time

from benchharness.storage.trackers.protocol import Report, TrackedTrial

_KEY_TAG = "benchharness_trial"
_opening = threading.Lock()
"""The trials of a pack would all set up the store, and create the experiment, at once."""


class Run:
    """MLflow's own settings, such as `MLFLOW_TRACKING_URI`, say where the run goes."""

    def __init__(self, trial: TrackedTrial) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        with _opening:
            from mlflow import MlflowClient
            from mlflow.entities import Param

            client = self._client = MlflowClient()
            experiment = self._experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", trial.group))
        earlier = client.search_runs([experiment], f"tags.{_KEY_TAG} = '{trial.key}'")
        tags = {_KEY_TAG: trial.key}
        run = earlier[0] if earlier else client.create_run(experiment, None, tags, trial.name)
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        hparams = {_plain(key): str(value) for key, value in trial.hparams.items()}
        new = [Param(key, value) for key, value in hparams.items() if key not in run.data.params]
        client.log_batch(self._id, params=new)
        # For each metric alone, since a kill can come between two of one report.
        self._last_steps = {
            name: max(metric.step for metric in client.get_metric_history(self._id, name))
            for name in run.data.metrics
        }

    def append(self, report: Report) -> None:
        from mlflow.entities import Metric

        step, now = int(report["global_step"]), int(time.time() * 1000)
        metrics = [
            Metric(_plain(column), value, now, step)
            for column, value in report.items()
            if not math.isnan(value) and step > self._last_steps.get(_plain(column), -1)
        ]
        self._client.log_batch(self._id, metrics)

    def close(self) -> None:
        self._client.set_terminated(self._id)

    def _experiment(self, name: str) -> str:
        from mlflow import MlflowException

        try:
            return self._client.create_experiment(name)
        except MlflowException:  # Asking first would race with the study's other workers.
            if existing := self._client.get_experiment_by_name(name):
                return existing.experiment_id
            raise


def _plain(name: str) -> str:
    """MLflow refuses other characters, and names that look like relative paths."""
    return re.sub(r"[^\w.\- /]|^[./]|(?<=/)[./]|[./ ]$", "_", name)[:250]
