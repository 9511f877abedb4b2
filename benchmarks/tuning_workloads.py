"""The small workloads of `tuning.py`, and searches and single trials on them."""

import contextlib
import functools
import json
import math
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

from measuring import FASHION_MNIST

import benchharness as bh
from benchharness.plan.manifest import read_manifest
from benchharness.results.study_results import Run, load_results

NUM_STEPS = 240
OPTIMIZERS = ("adam", "nesterov", "muon", "distributed_shampoo")
_CHOOSING_SEEDS, _JUDGING_SEEDS = range(2**30, 2**30 + 4), range(2**31, 2**31 + 6)
_TRANSFORMER = {"emb_dim": 32, "qkv_dim": 32, "mlp_dim": 64, "num_heads": 2, "num_layers": 1}
_GNN = {"latent_dim": 16, "hidden_dims": [32], "num_message_passing_steps": 1, "dropout_rate": 0.0}


def workloads(data: Path) -> dict[str, dict]:
    """`data` has tiny_shakespeare.txt and tox21.csv."""
    common = {"num_train_steps": NUM_STEPS, "eval_train_num_batches": 0}
    common |= {"eval_steps": [NUM_STEPS], "target": {"metric": "valid/ce_loss", "mode": "below"}}
    own = {
        "dense": {
            "model": "fully_connected",
            "dataset": "fashion_mnist",
            "data_dir": str(FASHION_MNIST),
            "hparam_overrides": {"hid_sizes": [64, 64], "batch_size": 128},
            "eval_batch_size": 1000,
            "eval_num_batches": 5,
            "test_num_batches": 5,
        },
        "text": {
            "model": "transformer",
            "dataset": "text",
            "data_dir": str(data / "tiny_shakespeare.txt"),
            "hparam_overrides": _TRANSFORMER
            | {"positions": "rotary", "max_target_length": 32, "batch_size": 8},
            "eval_batch_size": 64,
            "eval_num_batches": 6,
        },
        "convolutional": {
            "model": "simple_cnn",
            "dataset": "fashion_mnist",
            "data_dir": str(FASHION_MNIST),
            "hparam_overrides": {"num_filters": [4, 8], "kernel_sizes": [3, 3], "batch_size": 16},
            "eval_batch_size": 500,
            "eval_num_batches": 4,
            "test_num_batches": 4,
        },
        "graphs": {
            "model": "gnn",
            "dataset": "molecules",
            "data_dir": str(data / "tox21.csv"),
            "hparam_overrides": _GNN | {"batch_size": 16},
            "eval_batch_size": 128,
        },
    }
    return {name: settings | common for name, settings in own.items()}


def searched(
    workload: dict, optimizers: Sequence[str], folder: Path, **settings: object
) -> dict[str, list[list[Run]]]:
    """The tuning trials of each optimizer and repeat, where each search selects its best trial."""
    study = {"workloads": {"w": workload}, "algorithms": optimizers, "keep_checkpoints": "selected"}
    bh.run_study(study | {"selection": "best"} | settings, folder, phase="tune")
    [results] = load_results(folder, read_manifest(folder)).workloads
    return {entry.name: [repeat.tuning for repeat in entry.repeats] for entry in results.entries}


def best_known(workload: dict, long_searches: list[list[Run]], others: Sequence[Run] = ()) -> Run:
    """The best of the long searches' leaders and `others`, on seeds that only choose it.

    The lowest of several noisy losses is too low, so `mean_loss` measures it on other seeds.
    """
    leaders = [run for runs in long_searches for run in sorted(runs, key=lambda r: r.rank)[:3]]
    return min([*leaders, *others], key=lambda run: mean_loss(workload, run, _CHOOSING_SEEDS))


def mean_loss(workload: dict, run: Run, seeds: Sequence[int] = _JUDGING_SEEDS) -> float:
    """The final validation loss of a trial's hparams on new seeds. Infinity if one diverges."""
    not_options = ("model", "dataset", "hparam_file", "hparam_overrides", "target")
    options = {key: value for key, value in workload.items() if key not in not_options}
    trials = (json.dumps([run.record.hparams | {"rng_seed": seed}, options]) for seed in seeds)
    return statistics.mean(map(_loss, trials))


@functools.cache
def _loss(trial: str) -> float:
    hparams, options = json.loads(trial)
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(bh.TrainingDivergedError):
        *_, last = bh.train(bh.build_hparams(hparam_overrides=hparams), folder, **options)
        if math.isfinite(last["valid/ce_loss"]):
            return last["valid/ce_loss"]
    return math.inf
