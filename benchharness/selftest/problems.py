"""The small trials that the self-test runs."""

from pathlib import Path
from typing import Any

import numpy as np

from benchharness.hyperparameters.building import build_hparams
from benchharness.params.paths import by_path
from benchharness.runtime import devices
from benchharness.storage.checkpoints import load_checkpoint
from benchharness.training.trainer import train

Hparams = dict[str, Any]

_ADAM = {"optimizer": "adam", "opt_hparams.epsilon": 1e-5, "lr_hparams.base_lr": 0.003}


def language_model() -> Hparams:
    """Streamed tokens, a lookup and attention. Its sizes divide among any number of devices."""
    count = devices.mesh().size
    sizes = {"width": 64, "mlp_dim": 64 * count, "num_layers": 2, "batch_size": 2 * count}
    return _ADAM | sizes | {"model": "llama", "dataset": "text", "max_target_length": 64}


def convolutional_network() -> Hparams:
    """Data on the device, convolutions and BatchNorm."""
    sizes = {"blocks_per_group": 1, "channel_multiplier": 1, "batch_size": 8 * devices.mesh().size}
    return _ADAM | sizes | {"model": "wide_resnet", "dataset": "digits"}


def dense_network() -> Hparams:
    return _ADAM | {"model": "fully_connected", "dataset": "digits"}


def write_text(folder: Path) -> None:
    letters = np.random.default_rng(0).binomial(90, 0.5, 2_000_000) + 32
    (folder / "text.txt").write_bytes(letters.astype(np.uint8).tobytes())


def options_for(hparams: Hparams, folder: Path, num_steps: int) -> dict[str, Any]:
    text = {"data_dir": folder / "text.txt"} if hparams["dataset"] == "text" else {}
    return text | {"num_train_steps": num_steps, "eval_frequency": 5, "eval_num_batches": 2}


def run(hparams: Hparams, folder: Path, name: str, num_steps: int) -> None:
    options = options_for(hparams, folder, num_steps)
    list(train(build_hparams(hparam_overrides=hparams), folder / name, **options))


def distance(one: Path, other: Path) -> float:
    """Between the final parameters of two trials, relative to their norm."""
    first, second = (
        np.concatenate([w.ravel() for w in by_path(load_checkpoint(trial)["params"]).values()])
        for trial in (one, other)
    )
    return float(np.linalg.norm(first - second) / np.linalg.norm(second))
