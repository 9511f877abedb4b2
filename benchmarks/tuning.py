"""How close each search comes to the best known point, on real trials.

    pip install optuna
    python benchmarks/tuning.py DATA_DIR RESULTS_DIR [--only PATTERN ...]

DATA_DIR has tiny_shakespeare.txt and tox21.csv, and Fashion-MNIST's IDX files are installed. It
runs about 5,000 trials, and then prints the tables of docs/how-to/tuning.md. Each part is saved in
RESULTS_DIR under a name such as `text-muon-adaptive`, so the script resumes, and processes with
different patterns can share the work.
"""

import argparse
import collections
import fnmatch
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
from benchharness.studies.spec.auto_spaces import RATE, auto_space
from benchharness.studies.spec.spaces import as_hparam
from benchharness.studies.sweep import StudyMonitor, SweepOptions, sweep
from benchharness.training.workload.dataset_loading import reusing_datasets

REPEATS, BUDGET, LONG_BUDGET = 3, 16, 64
RETEST_SEEDS = (2**30, 2**30 + 1)
PRUNED_BUDGET = 11
PRIORS_CHOSEN_ON = ("dense", "text")


def search(
    workload: dict, optimizer: str, space: str | dict, **settings: object
) -> list[list[Run]]:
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


@functools.cache
def _retest(trial: str) -> float:
    return statistics.mean(losses(*json.loads(trial), seed)[1] for seed in RETEST_SEEDS)


def retest(workload: dict, hparams: dict) -> float:
    return _retest(json.dumps([workload, flatten(hparams) | {"rng_seed": 0}], sort_keys=True))


def retests(workload: dict, repeats: list[list[Run]], budget: int | None = None) -> list[float]:
    """For each repeat, the retest's mean loss at the best of the first trials."""
    return [retest(workload, select(runs[:budget]).record.hparams) for runs in repeats]


adaptive_search = functools.partial(search, space="auto", search="adaptive")


def default(workload: dict, optimizer: str) -> dict[str, list[float]]:
    repeats = search(workload, optimizer, "default", num_trials=2 * BUDGET)
    return {f"default, {n}": retests(workload, repeats, n) for n in (BUDGET, 2 * BUDGET)}


def long(workload: dict, optimizer: str) -> dict[str, list[float]]:
    [runs] = adaptive_search(workload, optimizer, num_trials=LONG_BUDGET, num_studies=1, seed=1)
    leaders = sorted(runs, key=lambda run: run.rank)[:3]
    return {"long": [retest(workload, run.record.hparams) for run in leaders]}


def adaptive(workload: dict, optimizer: str) -> dict[str, list[float]]:
    repeats = adaptive_search(workload, optimizer, num_trials=BUDGET)
    found = {f"adaptive, {n}": retests(workload, repeats, n) for n in (PRUNED_BUDGET, BUDGET)}
    found["TPE, 16"] = [retest(workload, by_tpe(workload, optimizer, runs)[1]) for runs in repeats]
    return found


def pruned(workload: dict, optimizer: str) -> dict[str, list[float]]:
    reported = workload | {"eval_steps": [NUM_STEPS * n // 12 for n in (3, 4, 6, 8, 9, 12)]}
    repeats = adaptive_search(reported, optimizer, num_trials=PRUNED_BUDGET, prune=True)
    assert all(sum(map(share_run, runs)) <= PRUNED_BUDGET + 1e-6 for runs in repeats)
    return {"pruned, 11": retests(workload, repeats), "trials when pruned": [*map(len, repeats)]}


def too_low(workload: dict, optimizer: str) -> dict[str, list[float]]:
    """Adam's best rate is 0.01 or more on every workload here."""
    space = {"extends": "auto", RATE: {"min": 1e-6, "max": 1e-4, "scaling": "log", "widen": True}}
    repeats = adaptive_search(workload, optimizer, space=space, num_trials=20)
    selected = [select(runs).point.hparams[RATE] for runs in repeats]
    return {"too low, 20": retests(workload, repeats), "rates when too low": selected}


PARTS = {
    default: OPTIMIZERS,
    adaptive: OPTIMIZERS,
    long: OPTIMIZERS,
    pruned: ("adam", "muon"),
    too_low: ("adam",),
}


def show(folder: Path) -> None:
    rows, counts, results = [], [], collections.defaultdict(dict)
    for file in sorted(folder.glob("*.json")):
        results[tuple(file.stem.split("-")[:2])] |= json.loads(file.read_text())
    for (workload, optimizer), found in results.items():
        counts += found.pop("trials when pruned", [])
        if rates := found.pop("rates when too low", None):
            print(f"From a range that ends at 0.0001, {workload} selected the rates {rates}")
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
    whole = table.drop(columns=["pruned, 11", "too low, 20"], errors="ignore")
    with_pruning = table[table["pruned, 11"].notna()][
        ["pruned, 11", "adaptive, 11", "adaptive, 16"]
    ]
    is_held_out = ~whole.index.get_level_values("workload").isin(PRIORS_CHOSEN_ON)
    for groups in (
        whole.groupby("workload"),
        whole.groupby("optimizer"),
        whole[is_held_out].groupby("optimizer"),
        whole.groupby(["held out" if held else "priors" for held in is_held_out]),
        whole.groupby(["all"] * len(whole)),
        with_pruning.groupby("workload"),
        with_pruning.groupby(["all"] * len(with_pruning)),
        table[["too low, 20", "adaptive, 16"]].dropna().groupby("workload"),
    ):
        print(groups.agg(mean_and_error).to_string(), end="\n\n")
    print(f"With pruning, the steps of 11 trials paid for {statistics.mean(counts):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("results_dir", type=Path)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN")
    options = parser.parse_args()
    options.results_dir.mkdir(parents=True, exist_ok=True)
    process_settings.tune()
    warnings.simplefilter("ignore")
    every = workloads(options.data_dir.absolute())
    for name, optimizer, part in itertools.product(every, OPTIMIZERS, PARTS):
        file = options.results_dir / f"{name}-{optimizer}-{part.__name__}.json"
        is_wanted = any(fnmatch.fnmatch(file.stem, pattern) for pattern in options.only)
        if is_wanted and not file.exists() and optimizer in PARTS[part]:
            with reusing_datasets():
                file.write_text(json.dumps(part(every[name], optimizer)))
    if options.only == ["*"]:
        show(options.results_dir)
