"""Trains `llama` on text over a grid of widths and learning rates, under `standard` and `mup`.

    python benchmarks/mup_transfer.py TEXT OUTPUT_DIR

It writes `mup_transfer.csv` and `mup_transfer.png`. Run again, it trains only what the CSV lacks.
"""

import argparse
import itertools
import math
import tempfile
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

import benchharness as bh

WIDTHS = (32, 64, 128, 256)
EXPONENTS = range(-10, -3)
KINDS = ("standard", "mup")
STEPS = 500
KEYS = ["parameterization", "width", "log2_rate", "seed"]


def final_loss(text: Path, kind: str, width: int, log2_rate: int, seed: int) -> float:
    overrides = {
        "parameterization": kind,
        "base_hparams": {"width": WIDTHS[0]},
        "width": width,
        "num_layers": 2,
        "head_dim": 16,
        "mlp": "squared_relu",
        "max_target_length": 32,
        "batch_size": 8,
        "rng_seed": seed,
        "opt_hparams.beta2": 0.95,
        "lr_hparams": {"schedule": "cosine_warmup", "base_lr": 2**log2_rate, "warmup_steps": "10%"},
    }
    hparams = bh.build_hparams(model="llama", dataset="text", hparam_overrides=overrides)
    options = {"eval_num_batches": 16, "test_num_batches": 0, "eval_train_num_batches": 0}
    options |= {"eval_batch_size": 32, "num_train_steps": STEPS, "eval_frequency": STEPS}
    with tempfile.TemporaryDirectory() as folder:
        try:
            *_, last = bh.train(hparams, Path(folder, "1"), data_dir=text, **options)
        except bh.TrainingDivergedError:
            return math.inf
    return last["valid/ce_loss"]


def plot(losses: pd.Series) -> Figure:
    figure = Figure(figsize=(8.5, 3.4), layout="constrained")
    colours = matplotlib.colormaps["viridis"]([0.85, 0.6, 0.33, 0.0])
    for panel, kind in zip(figure.subplots(1, 2, sharey=True), KINDS, strict=True):
        for width, colour, marker in zip(WIDTHS, colours, "os^D", strict=True):
            curve = losses[kind, width]
            panel.plot(2.0**curve.index, curve, marker=marker, ms=4, color=colour, label=width)
            panel.plot(2.0 ** curve.idxmin(), curve.min(), "o", ms=11, mfc="none", color=colour)
        panel.set_xscale("log", base=2)
        panel.set(title=kind, xlabel="Peak learning rate")
        panel.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Validation loss (nats per byte)")
    figure.legend(
        *panel.get_legend_handles_labels(), title="Width", frameon=False, loc="outside right center"
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    file = arguments.output / "mup_transfer.csv"
    rows = pd.read_csv(file).to_numpy().tolist() if file.exists() else []
    for seed, width, kind, exponent in itertools.product(
        range(arguments.seeds), WIDTHS, KINDS, EXPONENTS
    ):
        if (key := [kind, width, exponent, seed]) not in [row[:-1] for row in rows]:
            rows.append([*key, final_loss(arguments.text, *key)])
            print(*rows[-1], flush=True)
            pd.DataFrame(rows, columns=[*KEYS, "loss"]).to_csv(file, index=False)
    table = pd.read_csv(file)
    losses = table[table.seed < arguments.seeds].groupby(KEYS[:-1]).loss.mean()
    grid = losses.unstack()
    print(grid.round(3).assign(best=grid.idxmin(axis=1)).to_string())
    plot(losses).savefig(arguments.output / "mup_transfer.png", dpi=200)


if __name__ == "__main__":
    main()
