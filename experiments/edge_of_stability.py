"""The edge of stability (Cohen et al. 2021, 2022) on `digits`, with full batches.

    python experiments/edge_of_stability.py runs/edge_of_stability

Under gradient descent with learning rate r, sharpness rises to 2 / r. Under Adam with beta1 0.9,
the preconditioned sharpness settles near 38 / r. This trains both at three values of r, prints
where sharpness times r settled, and draws `edge_of_stability.png` in the given folder.
"""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import benchharness as bh

NUM_STEPS = 3000
NETWORK = {
    "hid_sizes": [64, 64],
    "activation_function": "tanh",
    "kernel_scales": [0.1, 0.1, 0.1],
    "l2_decay_factor": 0,
    "batch_size": 1197,
}
OPTIMIZERS = {
    "sgd": ("Gradient descent", (0.3, 0.45, 0.6), "max_eig_hess", "Sharpness", 2),
    "adam": ("Adam", (0.001, 0.002, 0.004), "max_eig_precond", "Preconditioned sharpness", 38),
}
"""For each: the plot title, learning rates, sharpness column, axis label and predicted limit."""
COLOURS = ("#0072B2", "#E69F00", "#009E73")


def train(folder: Path, optimizer: str, rate: float) -> pd.DataFrame:
    overrides = NETWORK | {"optimizer": optimizer, "lr_hparams.base_lr": rate}
    hps = bh.build_hparams(loss="mean_squared_error", hparam_overrides=overrides)
    is_adam = optimizer == "adam"
    callback = {"callback_name": "hessian", "num_batches": 1, "tolerance": 1e-3}
    callback |= {"precondition": is_adam, "eval_hessian": not is_adam}
    trial = folder / f"{optimizer}_{rate}"
    options = {"num_train_steps": NUM_STEPS, "eval_frequency": 25, "callback_configs": [callback]}
    for _ in bh.train(hps, trial, **options):
        pass
    return bh.load_measurements(trial).set_index("global_step")


def main(folder: Path) -> None:
    figure = Figure(figsize=(8.5, 3.3), layout="constrained")
    for panel, optimizer in zip(figure.subplots(1, 2), OPTIMIZERS, strict=True):
        title, rates, column, label, limit = OPTIMIZERS[optimizer]
        for rate, colour in zip(rates, COLOURS, strict=True):
            sharpness = train(folder, optimizer, rate)[f"hessian/{column}"]
            low, median, high = (sharpness.loc[NUM_STEPS // 2 :] * rate).quantile([0.1, 0.5, 0.9])
            print(f"{title} at {rate}: {median:.2f} (deciles {low:.2f} to {high:.2f})", flush=True)
            panel.plot(sharpness, color=colour, lw=1.2)
            panel.axhline(limit / rate, color=colour, ls="--", lw=0.9)
            place = {"xycoords": ("axes fraction", "data"), "va": "center", "color": colour}
            panel.annotate(f" {limit} / {rate}", (1, limit / rate), **place)
        panel.set(title=title, xlabel="Step", ylabel=label, xlim=(0, NUM_STEPS))
        panel.set_ylim(0, 1.3 * limit / min(rates))
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(folder / "edge_of_stability.png", dpi=150)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
