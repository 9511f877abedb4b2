"""The speed-ups in time of finished comparisons, if other work distorted their own timings.

python benchmarks/step_times.py STUDY_DIR...

It trains one retest of each algorithm again, three times in turns, and uses the median times.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import pandas as pd

import benchharness as bh
from benchharness.plan.manifest import read_manifest
from benchharness.results.records import read_json
from benchharness.runtime import process_settings

ROUNDS = 3


def seconds_per_step(trial: Path) -> float:
    stored = read_json(trial / "meta_data.json")["run_options"]
    options = {key: stored[key] for key in ("data_dir", "num_train_steps", "eval_frequency")}
    options |= {"eval_num_batches": 1, "test_num_batches": 1, "eval_train_num_batches": 0}
    with tempfile.TemporaryDirectory() as folder:
        *_, last = bh.train(bh.build_hparams(hparam_file=trial / "hparams.json"), folder, **options)
    return last["train_time"] / last["global_step"]


def show(study: Path) -> None:
    trials = pd.read_csv(study / "trials.csv").query("phase == 'retest'")
    speedups = pd.read_csv(study / "speedups.csv")
    baseline = read_manifest(study).baseline
    rivals = speedups[speedups.algorithm != baseline]
    shared = trials[trials.global_step == rivals.budget.iloc[0]]
    first = shared.groupby("algorithm").trial_dir.first().map(Path)
    rounds = [first.map(seconds_per_step) for _ in range(ROUNDS)]
    seconds = {name: statistics.median(each[name] for each in rounds) for name in first.index}
    for row in rivals.itertuples():
        cost = seconds[row.algorithm] / seconds[baseline]
        print(
            f"{study.name}, {row.algorithm}: a step takes {cost:.2f} times the "
            f"{1000 * seconds[baseline]:.2f} ms of {baseline}. In time, {row.speedup / cost:.2f}."
        )


if __name__ == "__main__":
    process_settings.tune()
    for argument in sys.argv[1:]:
        show(Path(argument))
