"""The trials and studies that kills.py stops, and their data."""

import dataclasses
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
PLUGINS = ROOT / "tests" / "plugins"
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
SMALL = {"hid_sizes": [16]}
CNN = {"model": "simple_cnn", "num_filters": [4], "kernel_sizes": [3]}
LLAMA = {"model": "llama", "dataset": "text", "metrics": "language_model_metrics", "width": 16}
LLAMA |= {"head_dim": 4, "num_layers": 1, "mlp_dim": 16, "max_target_length": 16}
RATE = "lr_hparams.base_lr"


@dataclasses.dataclass(frozen=True)
class Case:
    command: list[str]
    devices: int = 1
    saves_tuning: bool = True
    explains: bool = False
    """The command only prepares a study, and `explain` is what gets killed."""


def trial(
    optimizer: str, rate: float, steps: int, *flags: str, devices: int = 1, **hparams: Any
) -> Case:
    schedule = {"schedule": "cosine_warmup", "base_lr": rate, "warmup_steps": "10%"}
    hparams = {"optimizer": optimizer, "lr_hparams": schedule, "batch_size": 16} | hparams
    command = [
        *("train", f"--hparam_overrides={json.dumps(hparams)}", f"--num_train_steps={steps}"),
        *(f"--eval_frequency={steps // 20}", f"--checkpoint_steps=0,{steps // 3},{steps // 2}"),
        *("--eval_num_batches=4", "--checkpoint_frequency_secs=0", *flags),
    ]
    return Case(command, devices)


def study(
    file: Path, optimizers: list[str], space: Any, workload: dict | None = None, **keys: Any
) -> Case:
    """A key of `workload` that is None is left out."""
    common = {"num_train_steps": 90, "eval_frequency": 30, "checkpoint_frequency_secs": 0}
    common["target"] = {"metric": "valid/ce_loss", "mode": "below"}
    workload = {k: v for k, v in (common | (workload or {})).items() if v is not None}
    algorithms = {
        name: {"hparam_overrides": {"optimizer": name}, "search_space": space}
        for name in optimizers
    }
    content = {"search": "halton", "num_trials": 3, "num_studies": 1, "num_seeds": 2}
    content["workloads"] = {"w": workload}
    file.write_text(json.dumps(content | {"algorithms": algorithms} | keys))
    return Case(["sweep", str(file)], saves_tuning=keys.get("keep_checkpoints") != "selected")


def optimizer_cases() -> dict[str, Case]:
    fashion = [f"--data_dir={FASHION_MNIST}", "--dataset=fashion_mnist"]
    fashion = fashion if FASHION_MNIST.is_dir() else []
    patience = ["--early_stopping_target_name=valid/ce_loss", "--early_stopping_mode=below"]
    patience += ["--early_stopping_patience=8"]
    blocks = SMALL | {"opt_hparams.block_size": 32}
    modifiers = {"hid_sizes": [16, 16], "cautious": True, "hyperball": True}
    return {
        f"muon-{'fashion' if fashion else 'digits'}": trial("muon", 0.01, 1000, *fashion),
        "shampoo-digits": trial("distributed_shampoo", 0.01, 600, **blocks),
        "soap-digits": trial("soap", 0.003, 1500, ema_decay=0.9, **SMALL),
        "schedule_free-digits": trial("schedule_free_adamw", 0.02, 6000, *patience),
        # Saves by the clock fall between reports, at other steps in every run.
        "lion-digits": trial(
            "lion", 0.001, 20_000, "--checkpoint_frequency_secs=0.1", "--eval_frequency=4000"
        ),
        "momentum-digits": trial("momentum", 0.01, 600, total_accumulated_batch_size=32, **CNN),
        "kron-digits": trial("kron", 0.003, 600, **SMALL),
        "kl_shampoo-digits": trial("kl_shampoo", 0.003, 600, **SMALL),
        "mars-cautious-hyperball": trial("mars", 0.003, 1000, **modifiers),
    }


def bridge_cases() -> dict[str, Case]:
    """Both `restless` optimizers draw random numbers, and keep state in unusual places."""
    classes = f"--plugin={PLUGINS / 'torch_classes.py'}"
    entry = f"--plugin={PLUGINS / 'restless_submission.py'}"
    own_rate = {"lr_hparams": {}, "opt_hparams": {"rate": 0.05}}
    return {
        "optax-noisy_sgd": trial("optax.noisy_sgd", 0.01, 1000, **SMALL),
        "optax-sam": trial("optax.contrib.sam", 0.01, 1000, **SMALL),
        "torch-adamw": trial("torch.optim.AdamW", 0.01, 400, **SMALL),
        "torch-restless": trial("restless", 0.01, 400, classes, **SMALL),
        "algoperf-restless": trial("restless_submission", 0, 200, entry, **SMALL | own_rate),
    }


def workload_cases(folder: Path) -> dict[str, Case]:
    sys.path.insert(0, str(ROOT))
    from tests.datasets.written_data import write
    from tests.datasets.written_pairs import TINY_TRANSLATION, write_aligned
    from tests.datasets.written_recordings import TINY, write_fastmri, write_librispeech
    from tests.datasets.written_workloads import as_text, click_rows

    draw = np.random.default_rng(0)
    words = draw.choice(["step", "rate", "loss", "seed", "of", "the", "a"], 20_000)
    (folder / "words.txt").write_text(" ".join(words))
    for label, number in itertools.product(range(3), range(40)):
        (file := folder / "images" / f"class_{label}" / f"{number}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(draw.integers(0, 100 + 70 * label, (16, 20, 3), np.uint8)).save(file)
    for name in ("train_0", "train_1", "train_2", "val_0"):
        write(folder / "tokens" / f"{name}.bin", draw.zipf(1.5, 700).clip(0, 299).astype("<u2"))
    write(folder / "clicks", as_text(click_rows(400), "\t").encode())
    write_aligned(folder / "pairs")
    write_librispeech(folder / "speech")
    write_fastmri(folder / "mri")

    def on(data: str, optimizer: str, steps: int, **hparams: Any) -> Case:
        return trial(optimizer, 0.01, steps, f"--data_dir={folder / data}", **hparams)

    transformer = {"model": "transformer", "dataset": "text", "max_target_length": 16}
    transformer |= {"emb_dim": 8, "qkv_dim": 8, "mlp_dim": 8, "num_heads": 1, "num_layers": 1}
    stream = {"dataset": "image_folder", "image_size": 8, "use_mixup": True}
    mup = {"parameterization": "mup", "base_hparams": {"width": 8}, "tokenizer": "bpe:270"}
    dlrm = {"model": "dlrm", "dataset": "criteo1tb", "embed_dim": 4, "vocab_sizes": [4] * 26}
    dlrm |= {"mlp_bottom_dims": [8], "mlp_top_dims": [8, 1]}
    recordings = {name: {"model": name, "batch_size": 4} | TINY[name] for name in TINY}
    return {
        "adam-text": on("words.txt", "adam", 200, dropout_rate=0.1, **transformer),
        "nesterov-images": on("images", "nesterov", 100, **stream, **CNN),
        "normuon-llama-tokens": on("tokens", "normuon", 200, remat="layer", **LLAMA),
        "adam-llama-sharded": on("tokens", "adam", 100, devices=4, param_shards=2, **LLAMA),
        "adam-llama-mup": on("words.txt", "adam", 200, model_dtype="bfloat16", **LLAMA, **mup),
        "adam-translation": on("pairs", "adam", 100, model="encoder_decoder", **TINY_TRANSLATION),
        "nadamw-conformer": on("speech", "nadamw", 60, **recordings["conformer"]),
        "adam-deepspeech": on("speech", "adam", 60, **recordings["deepspeech"]),
        "scion-mri": on("mri", "scion", 100, **recordings["unet"]),
        "adagrad-clicks": on("clicks", "adagrad", 200, **dlrm),
    }


def study_cases(folder: Path) -> dict[str, Case]:
    rates = [{RATE: rate} for rate in (1e30, 0.03, 0.003)]  # The first diverges.
    too_low = {RATE: {"min": 1e-5, "max": 1e-3, "scaling": "log", "widen": True}}
    wide = {RATE: {"min": 1e-4, "max": 1, "scaling": "log"}}
    small = {"hparam_overrides": SMALL, "eval_frequency": 15}
    rounds = {"search": "adaptive", "prune": True, "num_trials": 10}
    unsaved = small | {"checkpoint_frequency_secs": None}
    scales = {"scales": {"small": {"hid_sizes": [8]}, "large": SMALL}, "tune_at": "small"}
    scales |= {"num_train_steps": None, "budgets": [30, 60]}
    pair = ["adam", "sgd"]
    settings: dict[str, tuple[list[str], Any, dict, dict]] = {
        "adam-nesterov": (["adam", "nesterov"], rates, {}, {}),
        "muon-sgd": (["muon", "sgd"], rates, {}, {}),
        "adaptive-pruned": (["adam"], too_low, small, rounds),
        "packs": (pair, rates, small, {"pack": 3}),
        "packs-pruned-unsaved": (
            *(pair, wide, unsaved),
            rounds | {"pack": "auto", "keep_checkpoints": "selected"},
        ),
        "scales": (pair, wide, scales, {"baseline": "sgd"}),
        "explain": (["adam", "muon", "sgd"], rates, small, {}),
    }
    cases = {
        f"study-{name}": study(folder / f"{name}.json", *arguments, **keys)
        for name, (*arguments, keys) in settings.items()
    }
    return cases | {"study-explain": dataclasses.replace(cases["study-explain"], explains=True)}


def write_cases(folder: Path) -> dict[str, Case]:
    """The data that they need goes to `folder`."""
    return optimizer_cases() | bridge_cases() | workload_cases(folder) | study_cases(folder)
