"""The trainer against `plain_loop.py` and `torch_loop.py`, in alternating processes.

    pip install torch
    python benchmarks/training_speed.py [--repeats=5] [--only=fully_connected]

Needs Fashion-MNIST's IDX files. No side has a compilation cache. Figures are medians.
"""

import argparse
import importlib.util
import json
import random
import tempfile
from pathlib import Path

import numpy as np
from loop_data import L2
from measuring import FASHION_MNIST, TRAIN, run, show

TRANSFORMER = {"emb_dim": 64, "qkv_dim": 64, "mlp_dim": 256, "num_heads": 4, "num_layers": 2}
LENGTH = 64
CASES = {
    "fully_connected": ({"hid_sizes": [256, 256]}, 128, 2000, 0.05),
    "simple_cnn": ({}, 128, 120, 0.001),
    "wide_resnet": ({"blocks_per_group": 1, "channel_multiplier": 1}, 32, 120, 0.01),
    "transformer": (TRANSFORMER, 16, 240, 0.01),
    "resnet": ({"num_layers": 18, "num_filters": 16}, 64, 120, 0.01),
}
"""Model hparams, batch size, steps and rate. The steps take seconds, as the first few are slow."""


NAMES = [*CASES, "llama_tiny"]
Case = tuple[dict, dict, Path]
"""The loops' settings, the trainer's hparams, and the data."""


def with_momentum(model: str, data: Path, scratch: Path) -> Case:
    model_hparams, batch_size, steps, rate = CASES[model]
    settings = {"model": model, "model_hparams": model_hparams, "batch_size": batch_size}
    settings |= {"steps": steps, "rate": rate, "evaluate": model == "fully_connected"}
    settings |= {"length": LENGTH, "vocab_size": None, "adamw": None}
    overrides = {"batch_size": batch_size, "lr_hparams.base_lr": rate, "l2_decay_factor": L2}
    overrides |= {"optimizer": "momentum", "lr_hparams.schedule": "constant", **model_hparams}
    overrides |= {"model": model, "dataset": "fashion_mnist"}
    if model == "transformer":
        settings["vocab_size"] = 256
        overrides |= {"dataset": "text", "max_target_length": LENGTH}
        data = scratch / "letters.txt"
        data.write_bytes(bytes(random.Random(0).choices(range(97, 123), k=10**6)))
    return settings, overrides, data


def llama_tiny(scratch: Path) -> Case:
    """The shipped recipe, on random tokens."""
    recipe = json.loads((Path(__file__).parents[1] / "hparams" / "llama_tiny.json").read_text())
    del recipe["description"], recipe["num_epochs"]
    size = int(recipe.pop("tokenizer").removeprefix("bpe:"))
    data = scratch / "tokens.bin"
    np.random.default_rng(0).integers(0, size, 10**6, np.uint16).tofile(data)
    settings = {
        "model": "llama",
        "model_hparams": {key: recipe[key] for key in ("width", "num_layers", "tie_embeddings")},
        "batch_size": recipe["batch_size"],
        "steps": 240,
        "rate": recipe["lr_hparams"]["base_lr"],
        "evaluate": False,
        "length": recipe["max_target_length"],
        "vocab_size": size,
        "adamw": recipe["opt_hparams"] | {"grad_clip": recipe["grad_clip"]},
    }
    return settings, recipe | {"vocab_size": size}, data


def compare(model: str, data: Path, scratch: Path, repeats: int) -> None:
    case = with_momentum(model, data, scratch) if model in CASES else llama_tiny(scratch)
    settings, overrides, data = case
    steps, evaluate = settings["steps"], settings["evaluate"]
    flags = [f"--data_dir={data}", f"--hparam_overrides={json.dumps(overrides)}"]
    flags += [f"--num_train_steps={steps}", f"--eval_frequency={steps // 4}"]
    flags += ["--eval_num_batches=0"] * (not evaluate)
    loops = {"a plain loop": "plain_loop.py"}
    if model == "resnet":
        print("resnet has no baseline in PyTorch")
    elif importlib.util.find_spec("torch"):
        loops["PyTorch"] = "torch_loop.py"
    else:
        print("PyTorch is not installed")

    ours, theirs = [], {name: [] for name in loops}
    for repeat in range(repeats):
        folder = scratch / model / str(repeat)
        ours.append(run(*TRAIN, *flags, f"--experiment_dir={folder}"))
        size = json.loads((folder / "1" / "meta_data.json").read_text())["num_params"]
        for name, script in loops.items():
            theirs[name].append(
                run(Path(__file__).resolve().with_name(script), data, json.dumps(settings))
            )
            assert theirs[name][-1].result["num_params"] == size, f"{script} has another model"

    for name, runs in theirs.items():
        pairs = zip(ours, runs, strict=True)
        rates = [(steps / a.result["train_time"], b.result["steps_per_sec"]) for a, b in pairs]
        show(f"{model} against {name}, steps a second", rates)
    if evaluate:
        pairs = list(zip(ours, theirs["a plain loop"], strict=True))
        show(f"{model}, whole process (s)", [(a.seconds, b.seconds) for a, b in pairs])
        show(f"{model}, test error", [tuple(r.result["test/error_rate"] for r in pairs[0])])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, default=FASHION_MNIST)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", action="append", choices=NAMES)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for case in options.only or NAMES:
            compare(case, options.data_dir.absolute(), Path(folder), options.repeats)
