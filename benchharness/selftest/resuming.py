"""Whether a resumed trial equals an unbroken one. Each run has a process of its own.

Each also compiles for itself, as a job that is requeued on another node does: a GPU's compiler
times its candidate kernels, and may not choose the same ones twice.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchharness.runtime import devices
from benchharness.selftest import problems
from benchharness.storage.checkpoints import find_checkpoint
from benchharness.training.optimizer_check.findings import Finding

_RUNS = (("unbroken", 20), ("resumed", 10), ("resumed", 20))
_TRIALS = ("a language model in bfloat16", "a convolutional network")


def check_resuming(folder: Path) -> Iterator[Finding]:
    """Call it before this process uses JAX, which would take the accelerator for itself."""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    for number, (name, steps) in enumerate(_RUNS):
        command = [sys.executable, "-m", __name__, str(folder), name, str(steps), str(number)]
        if code := subprocess.run(command, env=environment, check=False).returncode:
            yield Finding("a trial runs", False, f"it exited with {code}, after the output above")
            return
    for number, trial in enumerate(_TRIALS):
        unbroken, resumed = (
            find_checkpoint(folder / f"{name}_{number}").arrays for name in ("unbroken", "resumed")
        )
        differing = [
            path for path in unbroken if unbroken[path].tobytes() != resumed[path].tobytes()
        ]
        detail = f"{len(differing)} arrays differ, such as {differing[0]}" if differing else ""
        yield Finding(f"{trial} resumes bit for bit", not differing, detail)


def _run_in_child(folder: Path, name: str, steps: int, is_first: bool) -> None:
    if is_first:
        print(f"devices: {devices.summary()}", file=sys.stderr, flush=True)
    language = problems.language_model() | {"model_dtype": "bfloat16", "param_shards": "all"}
    for number, hparams in enumerate((language, problems.convolutional_network())):
        problems.run(hparams, folder, f"{name}_{number}", steps)


if __name__ == "__main__":
    _run_in_child(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4] == "0")
