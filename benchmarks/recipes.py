"""Trains the small recipes on real data, beside a simple baseline for each.

    python benchmarks/recipes.py DATA_DIR [novels] [shakespeare] [molecules] [clicks] [quantized]

DATA_DIR has `novels/` (train.txt.xz, val.txt.xz and test.txt.xz), `tiny_shakespeare.txt`,
`tox21.csv` and `criteo_sample.csv`. `quantized` reads Fashion-MNIST's IDX files instead.
"""

import argparse
import json
import lzma
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import FASHION_MNIST, TRAIN, run, train


def xz_bits(text: bytes) -> int:
    return 8 * len(lzma.compress(text, preset=9 | lzma.PRESET_EXTREME))


def novels(data_dir: Path, scratch: Path) -> None:
    folder = data_dir / "novels"
    train("llama_tiny", folder, "--eval_num_batches=32", f"--experiment_dir={scratch}")
    whole = run("-m", "benchharness", "eval", scratch / "1", "--eval_num_batches=1000").result
    training, *held_out = (
        lzma.decompress((folder / f"{name}.txt.xz").read_bytes())
        for name in ("train", "val", "test")
    )
    before = xz_bits(training)
    for split, text in zip(("valid", "test"), held_out, strict=True):
        alone, after = xz_bits(text) / len(text), (xz_bits(training + text) - before) / len(text)
        print(
            f"  {split}: {whole[f'{split}/bits_per_byte']:.2f} bits a byte; xz {alone:.2f}, "
            f"and {after:.2f} after the training text"
        )


def shakespeare(data_dir: Path, scratch: Path) -> None:
    file = data_dir / "tiny_shakespeare.txt"
    report = train("transformer_bytes", file)
    _, text = np.unique(np.fromfile(file, np.uint8), return_inverse=True)
    training, held_out = np.split(text, [len(text) * 9 // 10])
    counts = np.ones((text.max() + 1,) * 2)  # Add-one smoothing.
    np.add.at(counts, (training[:-1], training[1:]), 1)
    bigram = -np.log(counts / counts.sum(1, keepdims=True))[held_out[:-1], held_out[1:]].mean()
    print(f"  {report['valid/ce_loss']:.2f} nats a byte, against {bigram:.2f} for bigrams")


def molecules(data_dir: Path, scratch: Path) -> None:
    file = data_dir / "tox21.csv"
    precision = train("gnn_molecules", file)["test/average_precision"]
    positive = pd.read_csv(file).select_dtypes("number").mean().mean()
    print(f"  mean average precision {precision:.2f}; {positive:.1%} of the labels are positive")


def clicks(data_dir: Path, scratch: Path) -> None:
    flags = "--num_train_steps=40", f"--experiment_dir={scratch}"
    train("dlrm_criteo", data_dir / "criteo_sample.csv", *flags)
    first, *_, last = pd.read_csv(scratch / "1" / "measurements.csv").train_cost
    print(f"  the training cost goes from {first:.2f} to {last:.2f}")


def quantized(data_dir: Path, scratch: Path) -> None:
    network = {"dataset": "fashion_mnist", "hid_sizes": [64, 64]}
    network["lr_hparams"] = {"schedule": "cosine", "base_lr": 0.05}
    flags = f"--data_dir={FASHION_MNIST}", "--num_train_steps=1500", "--eval_frequency=1500"
    for bits in (None, 8, 4):
        quantization = {"weight_bits": bits, "activation_bits": bits, "unsigned": ["*"]}
        overrides = json.dumps(network | {"quantization": quantization})
        report = run(*TRAIN, *flags, f"--hparam_overrides={overrides}").result
        print(f"{bits or 32} bits: test error {report['test/error_rate']:.4f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (novels, shakespeare, molecules, clicks, quantized)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("names", nargs="*", default=list(parts), help=", ".join(parts))
    arguments = parser.parse_args()
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](arguments.data_dir.resolve(), Path(folder))
