"""Whether the shortest study is fair: AdamW on two language models, and studies of twins.

    python benchmarks/fairness.py DATA_DIR RESULTS_DIR {baseline,held_out,twins} [--studies N]

DATA_DIR has tiny_shakespeare.txt and novels/. The parts resume from RESULTS_DIR, and print the
figures of docs/results/checks.md.
"""

import argparse
import collections
import statistics
from pathlib import Path

import optax
import pandas as pd
from measuring import FASHION_MNIST
from tuning_workloads import mean_loss, searched

import benchharness as bh
from benchharness.results.study_results import select
from benchharness.runtime import process_settings
from benchharness.training.workload.dataset_loading import reusing_datasets


def _once_at(steps: int) -> dict:
    return {"num_train_steps": steps, "eval_frequency": steps, "eval_train_num_batches": 0}


def baseline(data: Path, folder: Path, studies: int) -> None:
    """The model on which the starts of `auto` were chosen, judged on its whole validation split."""
    sizes = {"width": 32, "head_dim": 16, "num_layers": 1, "max_target_length": 32}
    workload = _once_at(120) | {
        "hparam_file": "llama_tiny",
        "data_dir": data / "tiny_shakespeare.txt",
        "hparam_overrides": sizes | {"tokenizer": "bytes"},
        "eval_batch_size": 128,
        "test_num_batches": 0,
    }
    study = {"workloads": {"w": workload}, "algorithms": ["adam"], "keep_checkpoints": "selected"}
    print(bh.run_study(study, folder).T.to_string(header=False))


def held_out(data: Path, folder: Path, studies: int) -> None:
    """Another text and model, against the same searches made four times as long."""
    sizes = {"width": 48, "head_dim": 24, "num_layers": 2, "mlp_dim": 96, "max_target_length": 24}
    workload = _once_at(100) | {
        "model": "llama",
        "dataset": "text",
        "data_dir": str(data / "novels"),
        "hparam_overrides": sizes | {"mlp": "squared_relu", "attention": "dense", "batch_size": 6},
        "eval_batch_size": 128,
        "eval_num_batches": 4,
        "test_num_batches": 0,
    }
    [usual] = searched(workload, ["adam"], folder, num_studies=5, num_trials=None).values()
    count = 4 * len(usual[0])
    [longer] = searched(workload, ["adam"], folder, num_studies=5, num_trials=count).values()
    for repeats in (usual, longer):
        losses = [mean_loss(workload, select(runs)) for runs in repeats]
        error = statistics.stdev(losses) / len(losses) ** 0.5
        print(f"{len(repeats[0])} trials: {statistics.mean(losses):.4f} ± {error:.4f}")


@bh.registry.optimizers.register("copy", traceable=True)
def copy(learning_rate, momentum=0.9, b2=0.999, weight_decay=0.0, mask=None):
    """AdamW. Its hparams sort in another order, so its searches draw other points."""
    return optax.adamw(learning_rate, momentum, b2, weight_decay=weight_decay, mask=mask)


def twins(data: Path, folder: Path, studies: int) -> None:
    """The built-in AdamW against `copy`, or in every fifth study optax's. Packs only save time."""
    small = {"hid_sizes": [16], "batch_size": 16}
    sizes = {"emb_dim": 8, "qkv_dim": 8, "mlp_dim": 16, "num_heads": 1, "num_layers": 1}
    sampled = {"eval_batch_size": 256, "eval_num_batches": 1, "test_num_batches": 1}
    errors = {"target": {"metric": "valid/error_rate"}}
    workloads = {
        "digits": {"hparam_overrides": small},
        "fashion": {
            "dataset": "fashion_mnist",
            "data_dir": FASHION_MNIST,
            "hparam_overrides": small,
        }
        | sampled,
        "deep_digits": {"hparam_overrides": small | {"hid_sizes": [16] * 4}} | errors,
        "text": sampled
        | {"model": "transformer", "dataset": "text", "data_dir": data / "tiny_shakespeare.txt"}
        | {"hparam_overrides": sizes | {"max_target_length": 8, "batch_size": 8}},
    }
    verdicts: collections.Counter[tuple[str, str]] = collections.Counter()
    for seed in range(studies):
        name = list(workloads)[seed % len(workloads)]
        study = {"workloads": {name: _once_at(40) | workloads[name]}, "seed": seed, "pack": "auto"}
        twin = "copy" if seed % 5 else "optax.adamw"
        study |= {"algorithms": ["adam", twin], "keep_checkpoints": "selected"}
        study |= {"selection": "best"}
        if not (file := folder / str(seed) / "comparisons.csv").exists():
            bh.run_study(study, file.parent)
        [row] = pd.read_csv(file).itertuples()
        verdicts[name, row.verdict] += 1
        print(seed, name, twin, row.verdict, f"{row.ci_low:.3g} to {row.ci_high:.3g}", flush=True)
    print(*sorted(verdicts.items()), sep="\n")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (baseline, held_out, twins)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("results_dir", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--studies", type=int, default=40)
    options = parser.parse_args()
    process_settings.tune()
    with reusing_datasets():
        folder = options.results_dir / options.part
        parts[options.part](options.data_dir.absolute(), folder, options.studies)
