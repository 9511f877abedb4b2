"""Time and peak memory of a whole command, for some work and for ten times as much.

    python benchmarks/scaling.py [steps reports table text trials]

Starting up would hide a cost that grows too fast, so the time of a tiny run is taken off both.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import TRAIN, run

TINY_MODEL = '--hparam_overrides={"hid_sizes": [32], "batch_size": 32}'


def steps(count: int, folder: Path) -> list[object]:
    return [*TRAIN, TINY_MODEL, f"--num_train_steps={count}"]


def reports(count: int, folder: Path) -> list[object]:
    return [*steps(count, folder), "--eval_frequency=1"]


def table(rows: int, folder: Path) -> list[object]:
    values = np.random.default_rng(0).normal(size=(rows, 10))
    path = folder / "table.csv"
    np.savetxt(path, values, "%.4f", ",", header=",".join("abcdefghij"), comments="")
    recipe = "--hparam_file=table_regression", '--hparam_overrides={"target_column": "a"}'
    return [*TRAIN, *recipe, f"--data_dir={path}", "--num_train_steps=1"]


def text(size: int, folder: Path) -> list[object]:
    with (path := folder / "letters.txt").open("wb") as file:
        for _ in range(size // 10**4):  # In pieces, since a child's peak starts at its parent's.
            file.write(b"Ten bytes\n" * 1000)
    tiny = {"model": "transformer", "dataset": "text", "num_layers": 1, "batch_size": 2}
    flags = f"--hparam_overrides={json.dumps(tiny)}", "--num_train_steps=1", "--eval_num_batches=1"
    return [*TRAIN, *flags, f"--data_dir={path}"]


def trials(count: int, folder: Path) -> list[object]:
    target = {"metric": "valid/error_rate", "mode": "below"}
    space = {"lr_hparams.base_lr": {"min": 1e-3, "max": 0.1}}
    study = {
        "search": "halton",
        "num_trials": count,
        "num_studies": 1,
        "workloads": {"mlp": {"num_train_steps": 20, "eval_frequency": 10, "target": target}},
        "algorithms": {"momentum": {"search_space": space}},
    }
    (path := folder / "study.json").write_text(json.dumps(study))
    return ["-m", "benchharness", "sweep", path, "--phase=tune"]


SIZES = {
    steps: (10, 30_000),
    reports: (1, 500),
    table: (100, 100_000),
    text: (10**4, 2 * 10**8),
    trials: (1, 30),
}
"""The tiny run, and the smaller of the two that are compared."""


def compare(work, scratch: Path) -> None:
    tiny, size = SIZES[work]
    runs = {tiny: [], size: [], 10 * size: []}
    for amount in (tiny, size, 10 * size, size, tiny):
        runs[amount].append(run(*work(amount, scratch)))
    start, once, tenfold = (statistics.mean(r.seconds for r in side) for side in runs.values())
    low, high = (runs[amount][0].peak_megabytes for amount in (size, 10 * size))
    print(
        f"{work.__name__}, {size:,} and ten times that: {once - start:.1f} and "
        f"{tenfold - start:.1f} s after {start:.1f} s of start-up, ratio "
        f"{(tenfold - start) / (once - start):.1f}; peak {low:.0f} and {high:.0f} MB",
        flush=True,
    )


if __name__ == "__main__":
    named = {work.__name__: work for work in SIZES}
    if not set(sys.argv[1:]) <= set(named):
        sys.exit(__doc__)
    for name in sys.argv[1:] or named:
        with tempfile.TemporaryDirectory() as scratch:
            compare(named[name], Path(scratch))
