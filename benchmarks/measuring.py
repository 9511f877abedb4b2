"""Runs a Python child process or a recipe, and prints pairs of figures with their ratio."""

import dataclasses
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRAIN = ["-m", "benchharness", "train"]
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


@dataclasses.dataclass(frozen=True)
class Run:
    stdout: str
    stderr: str
    seconds: float
    peak_megabytes: float

    @property
    def result(self) -> dict:
        return json.loads(self.stdout)


def run(*arguments: object, cache: Path | None = None, **variables: str) -> Run:
    """In an empty folder. Without a `cache` folder, everything is converted and compiled anew."""
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile("w+") as log,
    ):
        env = os.environ | variables | {"XDG_CACHE_HOME": str(cache or Path(folder, "cache"))}
        env["JAX_ENABLE_COMPILATION_CACHE"] = str(cache is not None)
        env.pop("JAX_COMPILATION_CACHE_DIR", None)
        began = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, cwd=folder, env=env)
        stdout = child.stdout.read().decode()
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
        log.seek(0)
        if status:
            sys.exit(log.read())
        return Run(stdout, log.read(), seconds, usage.ru_maxrss / 1024)


def train(recipe: str, data_dir: Path, *flags: str) -> dict:
    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    began = cpu_seconds()
    finished = run(*TRAIN, f"--hparam_file={recipe}", f"--data_dir={data_dir}", *flags)
    print(
        f"{recipe}: {finished.result['global_step']:,} steps in {finished.seconds:.0f} s and "
        f"{cpu_seconds() - began:.0f} CPU seconds, peak {finished.peak_megabytes:.0f} MB"
    )
    return finished.result


def show(title: str, pairs: list[tuple[float, ...]]) -> None:
    ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratios = sorted(a / b for a, b in pairs)
    print(
        f"{title}: {ours:.4g} against {theirs:.4g}, ratio {statistics.median(ratios):.2f} "
        f"({ratios[0]:.2f} to {ratios[-1]:.2f})",
        flush=True,
    )
