"""The trainer against `plain_loop.py`, in alternating processes; then start-up and resume costs.

    python benchmarks/training_speed.py [--repeats=5] [--only=fully_connected]

Needs Fashion-MNIST's IDX files. Neither side has a compilation cache. Figures are medians.
"""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CASES = {
    "fully_connected": ({"hid_sizes": [256, 256]}, 128, 2000, 0.05),
    "simple_cnn": ({}, 128, 16, 0.001),
    "resnet": ({"num_layers": 18, "num_filters": 16}, 64, 60, 0.01),
    "wide_resnet": ({"blocks_per_group": 1, "channel_multiplier": 1}, 32, 20, 0.01),
}
"""Model hparams, batch size, steps and rate."""

MAIN = ["-m", "benchharness.main"]


@dataclasses.dataclass(frozen=True)
class Run:
    stdout: str
    seconds: float
    peak_megabytes: float

    @property
    def result(self) -> dict:
        return json.loads(self.stdout)


def run(*arguments: object) -> Run:
    env = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, cwd=folder, env=env)
        stdout = child.stdout.read().decode()
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
        if status:
            log.seek(0)
            sys.exit(log.read())
    return Run(stdout, seconds, usage.ru_maxrss / 1024)


def compare(model: str, data_dir: Path, repeats: int) -> None:
    model_hparams, batch_size, steps, rate = CASES[model]
    evaluate = model == "fully_connected"
    settings = {"model": model, "model_hparams": model_hparams, "batch_size": batch_size}
    settings |= {"steps": steps, "rate": rate, "evaluate": evaluate}
    overrides = {"batch_size": batch_size, "lr_hparams.base_lr": rate, "l2_decay_factor": 5e-4}
    overrides |= {"optimizer": "momentum", "lr_hparams.schedule": "constant", **model_hparams}
    flags = [f"--model={model}", "--dataset=fashion_mnist", f"--data_dir={data_dir}"]
    flags += [f"--hparam_overrides={json.dumps(overrides)}", f"--num_train_steps={steps}"]
    flags += [f"--eval_frequency={steps // 4}", *["--eval_num_batches=0"] * (not evaluate)]
    baseline = [
        Path(__file__).with_name("plain_loop.py").absolute(),
        data_dir,
        json.dumps(settings),
    ]
    pairs = [(run(*MAIN, *flags), run(*baseline)) for _ in range(repeats)]

    rates = [(steps / a.result["train_time"], b.result["steps_per_sec"]) for a, b in pairs]
    show(f"{model}, steps a second", rates)
    if evaluate:
        show(f"{model}, whole process (s)", [(a.seconds, b.seconds) for a, b in pairs])
        show(f"{model}, test error", [tuple(r.result["test/error_rate"] for r in pairs[0])])


def start_up(repeats: int) -> None:
    helps = [run(*MAIN, "--help").seconds for _ in range(repeats)]
    digits = run(*MAIN)
    print(f"--help: {statistics.median(helps):.2f} s")
    print(f"digits: {digits.seconds:.1f} s, peak {digits.peak_megabytes:.0f} MB")


def resume(repeats: int) -> None:
    """Both trials really train to their step; then each is continued by one step, repeatedly."""
    with tempfile.TemporaryDirectory() as folder:

        def train(trial: int, steps: int) -> float:
            flags = [
                f"--experiment_dir={folder}",
                f"--worker_id={trial}",
                "--eval_frequency=9999999",
            ]
            tiny = '--hparam_overrides={"hid_sizes": [], "batch_size": 8}'
            return run(*MAIN, *flags, tiny, f"--num_train_steps={steps}").seconds

        starts = 1_000_000, 10
        seconds = [tuple(train(start, start + i) for start in starts) for i in range(repeats + 1)]
    show("resuming at step 1,000,000 against step 10 (s)", seconds[1:])


def show(title: str, pairs: list[tuple[float, ...]]) -> None:
    ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratios = sorted(a / b for a, b in pairs)
    print(
        f"{title}: {ours:.4g} against {theirs:.4g}, ratio {statistics.median(ratios):.2f} "
        f"({ratios[0]:.2f} to {ratios[-1]:.2f})",
        flush=True,
    )


if __name__ == "__main__":
    extras = {"start_up": start_up, "resume": resume}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", action="append", choices=[*CASES, *extras])
    options = parser.parse_args()
    for name in options.only or [*CASES, *extras]:
        if name in extras:
            extras[name](options.repeats)
        else:
            compare(name, options.data_dir.absolute(), options.repeats)
