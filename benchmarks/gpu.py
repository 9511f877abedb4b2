"""Times training steps on one GPU, on random data. Each case has a process of its own.

    pip install '.[cuda]'
    python benchmarks/gpu.py [CASE ...]

A figure is the median of three rounds of steps, after one that is left out.
"""

import json
import os
import statistics
import sys
from pathlib import Path

import jax
import numpy as np
from measuring import run

import benchharness as bh

MUON, SOAP = {"optimizer": "muon"}, {"optimizer": "soap", "opt_hparams.variant": "blocked"}
FASTEST = {"deterministic": False}
ON_ONE = {"batch_size": 4}
IMAGES = {"dataset": "random_images", "batch_size": 256, "lr_hparams.base_lr": 0.01}
CASES = {
    "llama_130m": ("llama_130m", {}, 10),
    "llama_130m_nondeterministic": ("llama_130m", FASTEST, 10),
    "llama_130m_blockwise": ("llama_130m", {"attention": "blockwise"}, 10),
    "llama_130m_muon": ("llama_130m", MUON, 10),
    "llama_130m_soap": ("llama_130m", SOAP, 10),
    "llama_1b": ("llama_1b", ON_ONE, 5),
    "resnet50": ("resnet50_tpu", IMAGES, 10),
    "resnet50_nondeterministic": ("resnet50_tpu", IMAGES | FASTEST, 10),
    "digits": (None, {"model": "fully_connected", "dataset": "digits"}, 1000),
}
"""The recipe, its overrides, and the steps of a round. SOAP refreshes its bases once in ten."""


@bh.registry.datasets.register("random_images")
def random_images(location) -> bh.Dataset:
    random, shape = np.random.default_rng(0), (224, 224, 3)
    images = random.standard_normal((512, *shape), np.float32), random.integers(1000, size=512)
    spec = bh.DataSpec(input_shape=shape, output_shape=(1000,))
    return bh.Dataset.from_arrays(images, images, images, spec=spec)


def measure(name: str) -> None:
    recipe, overrides, steps = CASES[name]
    hparams = bh.build_hparams(hparam_file=recipe, hparam_overrides=overrides)
    options = {"eval_frequency": steps, "eval_num_batches": 0, "checkpoint_frequency_secs": 3600}
    if hparams.dataset == "text":
        np.save("tokens", np.random.default_rng(0).integers(32000, size=2**24, dtype="u2"))
        options["data_dir"] = "tokens.npy"
    reports = bh.train(hparams, "trial", num_train_steps=10_000, **options)
    _, *rates = (next(reports)["train_steps_per_sec"] for _ in range(4))
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    examples = hparams.batch_size * hparams.get("max_target_length", 1)
    print(json.dumps({"rates": rates, "examples": examples, "peak": peak}), flush=True)
    os._exit(0)  # Closing the generator would write a checkpoint of many gigabytes.


def show(name: str) -> None:
    finished = run(Path(__file__).resolve(), "--child", name)
    rates, examples, peak = finished.result.values()
    rate = statistics.median(rates)
    print(
        f"{name}: {1000 / rate:.4g} ms a step ({1000 / max(rates):.4g} to {1000 / min(rates):.4g}),"
        f" {rate * examples:,.0f} tokens or images a second, peak {peak / 1e9:.1f} GB;"
        f" the process took {finished.seconds:.0f} s",
        flush=True,
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        measure(sys.argv[2])
    if not set(sys.argv[1:]) <= set(CASES):
        sys.exit(f"{__doc__}\nThe cases are {', '.join(CASES)}.")
    for case in sys.argv[1:] or CASES:
        show(case)
