"""A callback that makes a short trial last, without using the CPU."""

import socket
import time
from pathlib import Path

import benchharness as bh


@bh.registry.callbacks.register("dawdling")
def dawdling(trial, *, folder: Path):
    """From step 10, a report takes the seconds in the file `slow-HOST`, and leaves `slept-HOST`."""

    def wait(snapshot):
        order = folder / f"slow-{socket.gethostname()}"
        if snapshot.global_step >= 10 and order.exists():
            seconds = float(order.read_text())
            (folder / f"slept-{socket.gethostname()}").write_text(str(trial.directory))
            time.sleep(seconds)

    return wait
