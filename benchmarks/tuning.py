"""How close each search comes to the best known point, on real trials.

    pip install optuna
    python benchmarks/tuning.py DATA_DIR RESULTS_DIR [--shard=I/N]

DATA_DIR has tiny_shakespeare.txt and tox21.csv, and Fashion-MNIST's IDX files are installed. It
runs about 5,000 trials. Each pair of a workload and an optimizer is saved in RESULTS_DIR, so the
script resumes, and shards can share the work. It then prints the tables of docs/tuning.md.
"""

import argparse
import functools
import itertools
import json
import math
import statistics
import tempfile
import warnings
from pathlib import Path

import pandas as pd
from tuning_workloads import NUM_STEPS, OPTIMIZERS, losses, workloads

from benchharness.analysis.results.manifest import read_manifest
from benchharness.analysis.results.study_results import Run, load_results, select
from benchharness.hyperparameters.merging import flatten
from benchharness.runtime import process_settings
from benchharness.studies.search.proposals import round_size
from benchharness.studies.search.rounds import share_run
from benchharness.studies.spec.spaces import as_hparam
from benchharness.studies.sweep import StudyMonitor, SweepOptions, sweep
from benchharness.training.workload.dataset_loading import reusing_datasets

REPEATS, BUDGET, LONG_BUDGET = 3, 16, 64
RETEST_SEEDS = (2**30, 2**30 + 1)
PRUNED_OPTIMIZERS, PRUNED_BUDGET = ("adam", "muon"), 11
PRIORS_CHOSEN_ON = ("dense", "text")


def search(workload: dict, optimizer: str, space: str, **settings: object) -> list[list[Run]]:
    """The tuning trials of each repeat of a study."""
    algorithm = {"hparam_overrides": {"optimizer": optimizer}, "search_space": space}
    study = {"workloads": {"w": workload}, "algorithms": {"a": algorithm}, "num_studies": REPEATS}
    with tempfile.TemporaryDirectory() as folder:
        file, directory = Path(folder, "study.yaml"), Path(folder, "study")
        file.write_text(json.dumps(study | settings))
        outcome = sweep(file, directory, SweepOptions(phase="tune"), StudyMonitor())
        assert not outcome.crashed, outcome.crash_message
        [entry] = load_results(directory, read_manifest(directory)).workloads[0].entries
    return [repeat.tuning for repeat in entry.repeats]


def by_tpe(workload: dict, optimizer: str, ours: list[Run]) -> tuple[float, dict]:
    """Optuna's best loss and hparams, with the space, first round and seeds of our search.

    It sees each result before it chooses the next point, which ours does not.
    """
    import optuna

    from benchharness.studies.spec.auto_spaces import auto_space

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    dimensions, first = auto_space(optimizer, {}, (), {})[1].dimensions, round_size(0)
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=first, multivariate=True, seed=ours[0].seed
    )
    study, tried = optuna.create_study(sampler=sampler), []
    for index, run in enumerate(ours):
        if index < first:
            positions = {k: d.position(run.point.hparams[k]) for k, d in dimensions.items()}
            study.enqueue_trial({k: min(max(x, 0), 1) for k, x in positions.items()})
        trial = study.ask()
        point = {k: as_hparam(d, d.at(trial.suggest_float(k, 0, 1))) for k, d in dimensions.items()}
        hparams = run.record.hparams | (run.point.hparams if index < first else point)
        loss = run.rank[0] if index < first else losses(workload, hparams, run.seed)[0]
        study.tell(trial, min(loss, 1e9))
        tried.append((loss, hparams))
    return min(tried, key=lambda pair: pair[0])


def measure(workload: dict, optimizer: str) -> dict[str, list[float]]:
    """For each search, the retest's mean loss in each repeat."""

    @functools.cache
    def retest_of(text: str) -> float:
        return statistics.mean(losses(workload, json.loads(text), s)[1] for s in RETEST_SEEDS)

    def retest(hparams: dict) -> float:
        return retest_of(json.dumps(flatten(hparams) | {"rng_seed": 0}, sort_keys=True))

    def retest_best(runs: list[Run]) -> float:
        return retest(select(runs).record.hparams)

    released = search(workload, optimizer, "default", num_trials=2 * BUDGET)
    adaptive = functools.partial(search, optimizer=optimizer, space="auto", search="adaptive")
    ours = adaptive(workload, num_trials=BUDGET)
    [long] = adaptive(workload, num_trials=LONG_BUDGET, num_studies=1, seed=1)
    found = {
        "default, 16": [retest_best(runs[:BUDGET]) for runs in released],
        "default, 32": [retest_best(runs) for runs in released],
        "TPE, 16": [retest(by_tpe(workload, optimizer, runs)[1]) for runs in ours],
        "adaptive, 11": [retest_best(runs[:PRUNED_BUDGET]) for runs in ours],
        "adaptive, 16": [retest_best(runs) for runs in ours],
        "long": [retest(run.record.hparams) for run in sorted(long, key=lambda r: r.rank)[:3]],
    }
    if optimizer in PRUNED_OPTIMIZERS:
        reported = workload | {"eval_steps": [NUM_STEPS * n // 12 for n in (3, 4, 6, 8, 9, 12)]}
        pruned = adaptive(reported, num_trials=PRUNED_BUDGET, prune=True)
        assert all(sum(map(share_run, runs)) <= PRUNED_BUDGET + 1e-6 for runs in pruned)
        found["pruned, 11"] = [retest_best(runs) for runs in pruned]
        found["trials when pruned"] = [len(runs) for runs in pruned]
    return found


def show(folder: Path) -> None:
    rows, counts = [], []
    for file in sorted(folder.glob("*.json")):
        (workload, optimizer), found = file.stem.split("-"), json.loads(file.read_text())
        counts += found.pop("trials when pruned", [])
        best = min(itertools.chain(*found.values()))
        rows += [
            (workload, optimizer, name, repeat, 100 * (loss / best - 1))
            for name, values in found.items()
            for repeat, loss in enumerate(values)
            if name != "long"
        ]
    keys = ["workload", "optimizer", "repeat"]
    table = pd.DataFrame(rows, columns=["workload", "optimizer", "search", "repeat", "excess"])
    table = table.pivot(index=keys, columns="search", values="excess")

    def mean_and_error(values: pd.Series) -> str:
        error = values.std() / math.sqrt(max(values.count(), 1))
        return f"{values.mean():.2f} ± {error:.2f}"

    print("The retest's loss above that of the best known point, in percent, ± a standard error")
    whole = table.drop(columns="pruned, 11", errors="ignore")
    is_held_out = ~whole.index.get_level_values("workload").isin(PRIORS_CHOSEN_ON)
    for groups in (
        whole.groupby("workload"),
        whole.groupby("optimizer"),
        whole[is_held_out].groupby("optimizer"),
        whole.groupby(["held out" if held else "priors" for held in is_held_out]),
        whole.groupby(["all"] * len(whole)),
        table.dropna().groupby("workload"),
        table.dropna().groupby(["all that were pruned"] * len(table.dropna())),
    ):
        print(groups.agg(mean_and_error).to_string(), end="\n\n")
    print(f"With pruning, the steps of 11 trials paid for {statistics.mean(counts):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("results_dir", type=Path)
    parser.add_argument("--shard", default="0/1")
    options = parser.parse_args()
    index, count = map(int, options.shard.split("/"))
    options.results_dir.mkdir(parents=True, exist_ok=True)
    process_settings.tune()
    warnings.simplefilter("ignore")
    every = workloads(options.data_dir.absolute())
    for name, optimizer in list(itertools.product(every, OPTIMIZERS))[index::count]:
        if not (file := options.results_dir / f"{name}-{optimizer}.json").exists():
            with reusing_datasets():
                file.write_text(json.dumps(measure(every[name], optimizer)))
    show(options.results_dir)
