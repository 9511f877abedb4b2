"""How close `selection: best` comes to each optimizer's best known point, on real trials.

    python benchmarks/tuning.py DATA_DIR RESULTS_DIR [--only WORKLOAD ...]

DATA_DIR has tiny_shakespeare.txt and tox21.csv, and Fashion-MNIST's IDX files are installed. It
runs about 5,000 trials, and then prints the table of docs/results/checks.md. It resumes from
RESULTS_DIR, and processes with different workloads can share the work.
"""

import argparse
import json
import math
import statistics
from pathlib import Path

import pandas as pd
from tuning_workloads import OPTIMIZERS, best_known, mean_loss, searched, workloads

from benchharness.results.study_results import select
from benchharness.runtime import process_settings
from benchharness.training.workload.dataset_loading import reusing_datasets

REPEATS, LONG_SEARCH = 3, 140


def measure(workload: dict, folder: Path) -> dict[str, dict]:
    """For each optimizer, the loss of each repeat's selection and of the best known point."""
    usual = searched(workload, OPTIMIZERS, folder, num_studies=REPEATS, num_trials=None)
    # The first repeat goes on, and keeps its trials.
    longer = searched(workload, OPTIMIZERS, folder, num_studies=1, num_trials=LONG_SEARCH)
    found = {}
    for name, repeats in usual.items():
        selected = [select(runs) for runs in repeats]
        found[name] = {
            "trials": len(repeats[0]),
            "selected": [mean_loss(workload, run) for run in selected],
            "best": mean_loss(workload, best_known(workload, longer[name], selected)),
        }
    return found


def show(folder: Path) -> None:
    rows = [
        (file.stem, name, own["trials"], 100 * (statistics.mean(own["selected"]) / own["best"] - 1))
        for file in sorted(folder.glob("*.json"))
        for name, own in json.loads(file.read_text()).items()
    ]
    table = pd.DataFrame(rows, columns=["workload", "optimizer", "trials", "excess"])
    excess = table.pivot(index="optimizer", columns="workload", values="excess")
    mean, error = excess.mean(axis=1), excess.std(axis=1) / math.sqrt(excess.shape[1])
    print("The loss of the selected points above that of the best known, in percent")
    print(excess.assign(mean=mean, standard_error=error).round(2).to_string(), end="\n\n")
    print(table.groupby("workload").trials.max().to_string(header=False), "trials a search")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("results_dir", type=Path)
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD")
    options = parser.parse_args()
    process_settings.tune()
    every = workloads(options.data_dir.absolute())
    for name in options.only or every:
        if not (file := options.results_dir / f"{name}.json").exists():
            with reusing_datasets():
                file.write_text(json.dumps(measure(every[name], options.results_dir / name)))
    show(options.results_dir)
