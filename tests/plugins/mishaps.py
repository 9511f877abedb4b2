"""A callback that logs every report, and makes the mishaps that files in `folder` ask for."""

import os
import signal
from pathlib import Path

import benchharness as bh


@bh.registry.callbacks.register("mishaps")
def mishaps(trial, *, folder: Path):
    """`SIGKILL-N` strikes once, at the Nth report of all; `crash-OPTIMIZER` raises while there."""

    def observe(snapshot):
        name = "/".join(trial.directory.parts[-2:])
        with (folder / "log").open("a") as log:
            log.write(f"{name} {snapshot.global_step}\n")
        count = len((folder / "log").read_text().splitlines())
        for order in folder.glob("SIG*"):
            signal_name, due = order.name.split("-")
            if count >= int(due) and snapshot.global_step > 5:
                try:
                    order.unlink()
                except FileNotFoundError:  # Another worker took it.
                    continue
                os.kill(os.getpid(), signal.Signals[signal_name])
        if (folder / f"crash-{trial.hparams.optimizer}").exists():
            raise MemoryError("as ordered")

    return observe
