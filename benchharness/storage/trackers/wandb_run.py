"""A trial as a run of Weights & Biases."""

import math
import os
import shutil

from benchharness.storage.trackers.protocol import Report, TrackedTrial


class Run:
    """W&B's own settings, such as `WANDB_MODE` and `WANDB_PROJECT`, say where the run goes."""

    def __init__(self, trial: TrackedTrial) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # It would call home, even offline.
        import wandb

        # An offline run cannot be continued, so it is written again, under the same id.
        for earlier in trial.directory.glob(f"wandb/offline-run-*-{trial.key}"):
            shutil.rmtree(earlier)
        is_offline = wandb.setup().settings.mode in ("offline", "dryrun")
        self._run = wandb.init(
            id=trial.key,
            name=trial.name,
            group=trial.group,
            project=os.environ.get("WANDB_PROJECT", "benchharness"),
            config=dict(trial.hparams),
            dir=trial.directory,
            resume=None if is_offline else "allow",
            reinit="create_new",  # The trials of a pack are open together.
            settings=wandb.Settings(console="off", quiet=True, init_timeout=45),
        )
        self._next_step = self._run.step if self._run.resumed else 0

    def append(self, report: Report) -> None:
        if (step := int(report["global_step"])) >= self._next_step:
            measured = {column: value for column, value in report.items() if not math.isnan(value)}
            self._run.log(measured, step=step, commit=True)

    def close(self) -> None:
        self._run.finish()
