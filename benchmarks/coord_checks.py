"""The coordinate check for each family of optimizers, with muP and without.

    python benchmarks/coord_checks.py TEXT OUTPUT_DIR [--only PATTERN]

It prints the range of the layers' slopes, and writes `coord_check.png` for `llama` with Adam.
"""

import argparse
import fnmatch
import itertools
from pathlib import Path

import flax.linen as nn
from matplotlib.figure import Figure

import benchharness as bh
from benchharness.hyperparameters.config import read_config
from benchharness.mup.slopes import draw, slopes_of
from benchharness.training.coordinates import DEFAULT_STEPS, measure_coordinates
from benchharness.training.options import read_options


class Mlp(nn.Module):
    width: int
    num_outputs: int

    @nn.compact
    def __call__(self, x, train):
        x = x.reshape(len(x), -1)
        for _ in range(3):
            x = nn.relu(nn.Dense(self.width)(x))
        return nn.Dense(self.num_outputs)(x)


@bh.registry.models.register("plain_mlp")
def plain_mlp(data, *, width: int = 64):
    return Mlp(width, data.num_outputs)


LLAMA = {"model": "llama", "dataset": "text", "max_target_length": 32, "batch_size": 8}
LLAMA |= {"head_dim": 16, "mlp": "squared_relu", "width": 32, "num_layers": 2}
LLAMA |= {"base_hparams": {"width": 32, "num_layers": 2}}
MLP = {"model": "plain_mlp", "base_hparams": {"width": 64}}
PROBLEMS = {
    "llama-width": (LLAMA, "width", (32, 64, 128, 256, 512), "mup"),
    "mlp-width": (MLP, "width", (64, 128, 256, 512, 1024), "mup"),
    "llama-depth": (LLAMA, "num_layers", (2, 8, 32), "completep"),
}
OPTIMIZERS = {
    "adam": ("adam", 1e-3, {}),
    "sgd": ("sgd", 0.03, {}),
    "muon": ("muon", 5e-3, {"bias_correction": True, "beta2": 0.999, "epsilon": 1e-8}),
    "soap": ("soap", 1e-3, {}),
    "soap_unmerged": (
        "soap",
        1e-3,
        {"variant": "blocked", "best_effort_shape_interpretation": False},
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--only", default="*", help="Such as 'mlp-width adam *'.")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    options, shown = read_options({"data_dir": arguments.text}), {}
    for problem, optimizer in itertools.product(PROBLEMS, OPTIMIZERS):
        hparams, key, values, scaled = PROBLEMS[problem]
        name, rate, own = OPTIMIZERS[optimizer]
        hparams = hparams | {"optimizer": name, "opt_hparams": own, "lr_hparams.base_lr": rate}
        for kind in ("standard", scaled):
            if not fnmatch.fnmatch(case := f"{problem} {optimizer} {kind}", arguments.only):
                continue
            built = bh.build_hparams(hparam_overrides=hparams | {"parameterization": kind})
            sizes = measure_coordinates(read_config(built), key, values, options)
            sizes.to_csv(arguments.output / f"{case.replace(' ', '_')}.csv", index=False)
            slopes = slopes_of(sizes)
            print(
                f"{case}: outputs up to {slopes.output.max():+.2f}, changes "
                f"{slopes.change.min():+.2f} to {slopes.change.max():+.2f}, "
                f"{(slopes.trend == 'grows').sum()} of {len(slopes)} layers grow",
                flush=True,
            )
            if (problem, optimizer) == ("llama-width", "adam"):
                shown[kind] = sizes
    if len(shown) == 2:
        figure = Figure(figsize=(8.5, 6), layout="constrained")
        for part, (kind, sizes) in zip(figure.subfigures(2), shown.items(), strict=True):
            draw(part, sizes, "width", DEFAULT_STEPS)
            part.suptitle(kind, fontweight="bold")
        figure.savefig(arguments.output / "coord_check.png", dpi=200)


if __name__ == "__main__":
    main()
