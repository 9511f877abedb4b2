"""The small workloads of `tuning.py`, and single trials on them."""

import contextlib
import math
import tempfile
from pathlib import Path

from measuring import FASHION_MNIST

import benchharness as bh

NUM_STEPS = 240
OPTIMIZERS = ("adam", "nesterov", "muon", "distributed_shampoo")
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


def losses(workload: dict, hparams: dict, seed: int) -> tuple[float, float]:
    """The final loss on `valid`, and on `test` if there is one. Infinity if it diverges."""
    not_options = ("model", "dataset", "hparam_overrides", "target")
    options = {key: value for key, value in workload.items() if key not in not_options}
    built = bh.build_hparams(hparam_overrides=hparams | {"rng_seed": seed})
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(bh.TrainingDivergedError):
        *_, last = bh.train(built, folder, **options)
        found = last["valid/ce_loss"], last.get("test/ce_loss", last["valid/ce_loss"])
        if all(map(math.isfinite, found)):
            return found
    return math.inf, math.inf
